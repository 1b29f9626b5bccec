# Shards DROID on a cluster of its own. The image is that of jobs/Dockerfile.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shard-droid
spec:
  entrypoint: python /home/ray/roboshard/jobs/shard_droid.py s3://BUCKET/droid_1.0.1 s3://BUCKET/stores/droid
  backoffLimit: 3 # a new attempt goes on from the shards that are finished
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # the image's
    authOptions:
      mode: token # Ray does not start without one; KubeRay 1.6 or newer makes it
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs the driver alone
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/roboshard:TAG
              envFrom:
                - secretRef:
                    name: aws-credentials # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION
              resources:
                limits: { cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi }
    workerGroupSpecs:
      - groupName: decoders
        replicas: 8
        minReplicas: 8
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: REGISTRY/roboshard:TAG
                envFrom:
                  - secretRef:
                      name: aws-credentials
                resources:
                  limits: { cpu: "16", memory: 24Gi, ephemeral-storage: 20Gi }
