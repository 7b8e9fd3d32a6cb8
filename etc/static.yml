# Machines that you already have. They need sshd and Python 3.9 or later: see docs/clouds/static.md.
# Check it with: crunch-dispatch config check --config FILE

# Nobody gets in until it is set.
# Make one with: python3 -c 'import secrets; print(secrets.token_hex(32))'
ManagementToken:

Dispatch:
  # Holds the leases on the hosts, as well as the queue. A relative path starts at this file.
  StateDir: /var/lib/crunch-dispatch

Containers:
  # A key with no passphrase, which each host's User accepts. Unset, it is ssh_key in StateDir.
  # DispatchPrivateKey: dispatch_key
  CloudVMs:
    Driver: static
    # Bastion: {Address: gate.example.org, User: crunch}
    DriverParameters:
      # Must list each host. Add one with: ssh-keyscan node1.example.org >> FILE
      KnownHosts: ~/.ssh/known_hosts
      Hosts:
        - {Address: node1.example.org, User: crunch, Type: tower}
        - {Address: node2.example.org, User: crunch, Type: tower}
        - Address: node3.example.org:2222
          User: crunch
          Type: desktop
          # Logs and work directories. A local disk is better than a home on NFS.
          Directory: /scratch/crunch
          Python: /opt/python/bin/python3

# What containers may use of a host, which may be less than it has.
InstanceTypes:
  tower: {VCPUs: 32, RAM: 128GiB, IncludedScratch: 2TB}
  desktop: {VCPUs: 6, RAM: 24GiB, IncludedScratch: 200GB}
