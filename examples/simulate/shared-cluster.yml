# A fleet that is too small for its users, for `simulate --fair-share`.
Containers:
  CloudVMs: {MaxInstances: 16}
InstanceTypes:
  node: {VCPUs: 96, RAM: 768GiB, Price: 6}
