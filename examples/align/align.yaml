# No {{column}} here, so it runs once.
- name: index
  image: &image localhost/crunch-align:1
  command: [bwa, index, -p, index/ref, index/ref.fa]
  ram: 256MiB
  inputs:
    - {url: data/reference.fa, path: index/ref.fa}
  outputs:
    - {path: index, url: results/index}

# One copy for each row. The cell goes in through `env`, so the shell never reads it as code.
- name: align
  image: *image
  env: {SAMPLE: "{{sample}}"}
  command:
    - sh
    - -ec
    - |
      bwa mem -v 1 -R "@RG\tID:$SAMPLE\tSM:$SAMPLE" ref/index/ref 1.fq 2.fq > aligned.sam
      samtools sort -m 100M aligned.sam > sorted.bam
  ram: 256MiB
  ram_max: 1GiB
  inputs:
    - {from: index, path: ref}
    - {url: "{{reads_1}}", path: 1.fq}
    - {url: "{{reads_2}}", path: 2.fq}
  outputs:
    - {path: sorted.bam, url: "results/bam/{{sample}}.bam"}

# Each copy waits for the `align` of its own row, and gets that one's file.
- name: stats
  image: *image
  command: [sh, -ec, "samtools flagstat bam/*.bam > stats.txt"]
  ram: 256MiB
  inputs:
    - {from: align, path: bam}
  outputs:
    - {path: stats.txt, url: "results/stats/{{sample}}.txt"}

# Once again. It gets the files of this sheet's rows, whatever else lies in results/.
- name: merge
  image: *image
  command:
    - sh
    - -ec
    - |
      samtools merge merged.bam bam/*.bam
      samtools coverage merged.bam | tee coverage.tsv
      grep -H 'primary mapped' stats/* > mapped.txt
  ram: 256MiB
  inputs:
    - {from: align, path: bam}
    - {from: stats, path: stats}
  outputs:
    - {path: merged.bam, url: results/merged.bam}
    - {path: coverage.tsv, url: results/coverage.tsv}
    - {path: mapped.txt, url: results/mapped.txt}
