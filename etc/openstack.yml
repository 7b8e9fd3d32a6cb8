# Buys servers from an OpenStack cloud. See docs/clouds/openstack.md.
# Try it with: crunch-dispatch cloudtest --config etc/openstack.yml

Containers:
  CloudVMs:
    Driver: openstack
    ImageID: Ubuntu 24.04             # a name or an id: openstack image list
    MaxInstances: 8
    # RootDiskSize: 40GiB             # boot from a volume; a flavor with no disk needs this
    DriverParameters:
      Cloud: openstack                # an entry of clouds.yaml; leave it out to use OS_* variables
      Networks: [private]             # the dispatcher must reach port 22 there
      SecurityGroups: [crunch]
      # AvailabilityZones: [az1, az2] # a sold-out zone gives way to the next
      # FloatingIPNetwork: public     # if the dispatcher runs outside the cloud

# `crunch-dispatch catalog` writes these from the cloud's flavors. OpenStack has no API for
# prices: put in your own, since the cheapest type that fits is bought.
InstanceTypes:
  medium: {ProviderType: m1.medium, VCPUs: 2, RAM: 4GiB, Price: 0.04}
  xlarge: {ProviderType: m1.xlarge, VCPUs: 8, RAM: 16GiB, Price: 0.16, AddedScratch: 200GiB}
