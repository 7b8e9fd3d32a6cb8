# A pool on Amazon EC2, on stock Ubuntu. docs/clouds/ec2.md has the IAM policy and every parameter.
# Put in your subnets and security group, then: crunch-dispatch cloudtest --config ec2.yml

# Nobody gets in until this is set.
# Make one with: python3 -c 'import secrets; print(secrets.token_hex(32))'
ManagementToken:

Containers:
  CloudVMs:
    Driver: ec2
    # An AMI's id, or a parameter that holds one. This one follows Canonical's updates.
    ImageID: resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
    RootDiskSize: 30GiB
    MaxInstances: 8
    DriverParameters:
      # With no keys here, the SDK looks in the environment, in ~/.aws and at this host's role.
      Region: us-east-1
      # One for each zone. If a zone is sold out, the next is tried.
      SubnetID: [subnet-0123456789abcdef0, subnet-0123456789abcdef1]
      # Must let this host in on port 22.
      SecurityGroupIDs: [sg-0123456789abcdef0]
      # Leave this out if the dispatcher is inside the VPC, and the subnets have a NAT gateway.
      PublicAddress: true
      EBSVolumeType: gp3
      # Pay the going spot price, even above the type's Price.
      SpotMaxPriceFactor: 0

# The prices are examples. `crunch-dispatch catalog` writes this section with today's.
InstanceTypes:
  m7i.large:
    VCPUs: 2
    RAM: 8GiB
    AddedScratch: 50GiB
    Price: 0.10
  m7i.2xlarge.spot:
    ProviderType: m7i.2xlarge
    VCPUs: 8
    RAM: 32GiB
    AddedScratch: 200GiB
    Preemptible: true
    Price: 0.18
  # An arm64 type needs an image of its own, and containers that are built for it.
  # m7g.large:
  #   Arch: arm64
  #   ImageID: resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/arm64/hvm/ebs-gp3/ami-id
  #   VCPUs: 2
  #   RAM: 8GiB
  #   Price: 0.08
