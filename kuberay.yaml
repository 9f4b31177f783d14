# One scoring run on Kubernetes, with KubeRay 1.6 or later. Build the image from the Dockerfile first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: recam-
spec:
  entrypoint: python -m recam nightly s3://bucket/shards --system s3://bucket/cascade --output s3://bucket/results --max-drop 0.05 --deadline 20h
  shutdownAfterJobFinishes: true
  # KubeRay submits the job only when all pods run, and --deadline counts from then. So a night without GPUs ends here.
  preRunningDeadlineSeconds: 3600
  activeDeadlineSeconds: 79200 # for a job that outlives its own --deadline
  backoffLimit: 1 # a second try goes on from the first, and a failed gate fails it too
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: { mode: token }
    headGroupSpec:
      rayStartParams: { num-cpus: "0", disable-usage-stats: "true" } # it runs the driver and no models
      template:
        spec:
          serviceAccountName: recam # with the S3 rights
          containers:
            - name: ray-head
              image: &image my-registry/recam:latest
              resources:
                limits: { cpu: 4, memory: 16Gi }
    workerGroupSpecs:
      - groupName: gpu
        # A fixed number: on Kubernetes, recam counts only the nodes that are up.
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: recam
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: { cpu: 4, memory: 24Gi, nvidia.com/gpu: 1 }
