# A small trainer that crashes once, and goes on from its checkpoint. See docs/training.md.
#
#   crunch-dispatch run --local --config examples/loopback.yaml examples/train/train.yaml

- name: train
  command: [python3, train.py]
  env: {CRASH_AT: 110}
  inputs: [{url: train.py, path: train.py}]
  outputs: [{path: model.json, url: results/model.json}]
  checkpoint: {path: state.json, every: 1s}
  retries: 1
