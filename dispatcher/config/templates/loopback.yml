Containers:
  # A container needs (its ram + this) x 100 / 95 of an instance's RAM.
  ReserveExtraRAM: 256MiB
  CloudVMs:
    # Containers run on this host, as the user who runs `serve`.
    Driver: loopback
    # MaxInstances: 4

# With no InstanceTypes there is one instance, the size of this host. To try a fleet:
# InstanceTypes:
#   small: {VCPUs: 2, RAM: 4GiB, Price: 0.08}
