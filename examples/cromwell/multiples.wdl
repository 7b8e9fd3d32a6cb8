version 1.0

workflow multiples {
  input {
    File numbers
    String image = "debian:12"
  }
  scatter (divisor in [3, 7]) {
    call pick { input: numbers = numbers, divisor = divisor, image = image }
  }
  call add { input: parts = flatten(pick.parts), image = image }
  output {
    Int total = add.total
    Array[Array[File]] parts = pick.parts
  }
}

task pick {
  input {
    File numbers
    Int divisor
    String image
  }
  command <<<
    awk '$1 % ~{divisor} == 0 {print > ($1 % 2 ? "odd.txt" : "even.txt")}' '~{numbers}'
  >>>
  output {
    Array[File] parts = glob("*.txt")
  }
  runtime {
    docker: image
    cpu: 2
    memory: "1 GB"
  }
}

task add {
  input {
    Array[File] parts
    String image
  }
  command <<<
    awk '{sum += $1} END {print sum}' ~{sep=" " parts}
  >>>
  output {
    Int total = read_int(stdout())
  }
  runtime {
    docker: image
  }
}
