# Counts the primes below 10,000,000 in six parts at once, then merges and checks the counts.
#
#   crunch-dispatch run --local --config examples/loopback.yaml examples/primes.yaml
#
# Each step gets its inputs and hands back its outputs, in the folder `results` beside this file.

- name: prepare
  env: &shared {LIMIT: 10000000, PARTS: 6}
  outputs: [{path: factors, url: results/factors}]
  command:
    - sh
    - -euc
    - |
      # Each composite number below the limit has a prime factor up to the limit's square root.
      awk -v limit="$LIMIT" 'BEGIN {
        for (n = 2; n * n < limit; n++) {
          for (d = 2; d * d <= n && n % d; d++) continue
          if (d * d > n) print n
        }
      }' > factors
      echo "$(wc -l < factors) small primes to sieve with"

- name: sieve
  env: *shared
  inputs: &factors [{from: prepare, path: in}]
  outputs: &part [{path: "part-*", url: results/parts/}]
  command:
    - sh
    - -euc
    - &sieve |
      awk -v part="$1" -v parts="$PARTS" -v limit="$LIMIT" '
        { factor[NR] = $1 }
        END {
          first = int(limit * (part - 1) / parts); stop = int(limit * part / parts)
          for (low = first < 2 ? 2 : first; low < stop; low = high) {
            high = low + 20000 < stop ? low + 20000 : stop
            for (i = 1; i <= NR; i++) {
              p = factor[i]; n = p * p
              if (n < low) n = low + (p - low % p) % p
              for (n -= low; n < high - low; n += p) struck[n] = low
            }
            for (n = 0; n < high - low; n++) if (struck[n] != low) count++
          }
          printf "%d primes from %d to %d\n", count, first, stop - 1
        }' in/factors > "part-$1"
      cat "part-$1"
    - sieve
    - 1
- {name: sieve, command: [sh, -euc, *sieve, sieve, 2],
   env: *shared, inputs: *factors, outputs: *part}
- {name: sieve, command: [sh, -euc, *sieve, sieve, 3],
   env: *shared, inputs: *factors, outputs: *part}
- {name: sieve, command: [sh, -euc, *sieve, sieve, 4],
   env: *shared, inputs: *factors, outputs: *part}
- {name: sieve, command: [sh, -euc, *sieve, sieve, 5],
   env: *shared, inputs: *factors, outputs: *part}
- {name: sieve, command: [sh, -euc, *sieve, sieve, 6],
   env: *shared, inputs: *factors, outputs: *part}

- name: merge
  env: *shared
  inputs: [{from: sieve, path: in}]
  outputs: [{path: total, url: results/total}]
  command:
    - sh
    - -euc
    - |
      total=$(awk '{ sum += $1 } END { print sum }' in/parts/part-*)
      echo "$total primes below $LIMIT" | tee total
      [ "$total" = 664579 ] || { echo "the known answer is 664579" >&2; exit 1; }
