# A GPU cluster on AWS: `ray up cluster.yaml`. docs/clusters.md says how to build the image and create the roles.
cluster_name: recam
max_workers: 5
upscaling_speed: 8 # a job asks for all its GPUs at once
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: my-registry/recam:latest # from the Dockerfile
  container_name: recam
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # it runs the drivers and no models
    node_config:
      InstanceType: m6i.xlarge
      # Docker and a current driver. torch needs 580 or later, and Ray's default image has an older one.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      IamInstanceProfile: { Name: recam-head }
      # Two hops, since the container is one away from the instance's credentials.
      MetadataOptions: { HttpTokens: required, HttpPutResponseHopLimit: 2 }
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 200, VolumeType: gp3 } }
  gpu:
    min_workers: 0
    max_workers: 4
    resources: { CPU: 8, GPU: 1 }
    node_config:
      InstanceType: g5.2xlarge # an A10G: 24 GB, and native bf16
      ImageId: *image
      IamInstanceProfile: { Name: recam-worker }
      MetadataOptions: { HttpTokens: required, HttpPutResponseHopLimit: 2 }
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 200, VolumeType: gp3 } }
  four-gpus: # for training, whose GPUs should share a node
    min_workers: 0
    max_workers: 1
    resources: { CPU: 48, GPU: 4 }
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      IamInstanceProfile: { Name: recam-worker }
      MetadataOptions: { HttpTokens: required, HttpPutResponseHopLimit: 2 }
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 200, VolumeType: gp3 } }

setup_commands: [] # the image has all that is needed
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
