# One "VM" on this host, whose containers all see the workflow's storage.
ManagementToken: only-for-this-example-on-this-machine
Dispatch:
  Mounts:
    - {Source: /tmp/crunch-snakemake, ReadOnly: false}
Containers:
  RuntimeEngine: podman
  CloudVMs: {Driver: loopback, MaxInstances: 1}
InstanceTypes:
  small: {VCPUs: 8, RAM: 16GiB, Price: 0.08}
