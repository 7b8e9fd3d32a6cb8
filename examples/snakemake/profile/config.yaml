executor: tes
jobs: 100
container-image: localhost/crunch-snakemake:1
default-storage-provider: fs
seconds-between-status-checks: 1
