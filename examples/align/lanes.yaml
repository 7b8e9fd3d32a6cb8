- name: index
  image: &image localhost/crunch-align:1
  command: [bwa, index, -p, index/ref, index/ref.fa]
  ram: 256MiB
  inputs:
    - {url: data/reference.fa, path: index/ref.fa}
  outputs:
    - {path: index, url: results/index}

# One copy for each lane.
- name: align
  image: *image
  env: {SAMPLE: "{{sample}}", LANE: "{{lane}}"}
  command:
    - sh
    - -ec
    - |
      bwa mem -v 1 -R "@RG\tID:$SAMPLE.$LANE\tSM:$SAMPLE" ref/index/ref 1.fq 2.fq > aligned.sam
      samtools sort -m 100M aligned.sam > sorted.bam
  ram: 256MiB
  inputs:
    - {from: index, path: ref}
    - {url: "{{reads_1}}", path: 1.fq}
    - {url: "{{reads_2}}", path: 2.fq}
  outputs:
    - {path: sorted.bam, url: "results/lanes/{{sample}}.{{lane}}.bam"}

# One copy for each sample, which gets the files of that sample's lanes.
- name: merge
  image: *image
  group_by: [sample]
  command: [sh, -ec, "samtools merge merged.bam lanes/*.bam"]
  ram: 256MiB
  inputs:
    - {from: align, path: lanes}
  outputs:
    - {path: merged.bam, url: "results/samples/{{sample}}.bam"}
