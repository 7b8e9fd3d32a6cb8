Containers:
  # It must have no passphrase. Unset, it is ssh_key in StateDir, which is made at the first start.
  # DispatchPrivateKey: dispatch_key  # FILL IN: a key that each host's User accepts
  CloudVMs:
    # Machines that you already have. They need sshd, and Python 3.9 or later.
    Driver: static
    # Bastion: {Address: gate.example.org, User: crunch}
    DriverParameters:
      # Must list each host. Add one with: ssh-keyscan node1.example.org >> FILE
      KnownHosts: ~/.ssh/known_hosts
      Hosts:
        - {Address: node1.example.org, User: crunch, Type: tower}  # FILL IN: your hosts, and a user on each
        # - Address: node2.example.org:2222
        #   User: crunch
        #   Type: desktop
        #   # Logs and work directories. A local disk is better than a home on NFS.
        #   Directory: /scratch/crunch
        #   Python: /opt/python/bin/python3

# What containers may use of a host, which may be less than it has.
InstanceTypes:
  tower: {VCPUs: 32, RAM: 128GiB, IncludedScratch: 2TB}  # FILL IN: the size of each kind of host
  # desktop: {VCPUs: 6, RAM: 24GiB, IncludedScratch: 200GB}
