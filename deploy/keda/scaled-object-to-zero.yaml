# In place of scaled-object.yaml, for workers that take jobs from a queue, and all go when it is empty.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: shop-workers
spec:
  scaleTargetRef:
    name: shop-workers
    envSourceContainerName: scaler-token
  minReplicaCount: 0
  maxReplicaCount: 20
  advanced:
    # One formula, so that a hold stops the queue's trigger too. A loop makes the queue grow.
    scalingModifiers:
      formula: running + waiting
      target: "4"
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
  triggers:
    - name: running
      type: external
      metadata:
        scalerAddress: reknit.reknit.svc:7317
        tokenFromEnv: REKNIT_VIEWER_TOKEN
        service: shop
        measure: runs_under_way
        targetValue: "4"
        scaleToZero: "true"
    - name: waiting
      type: redis
      metadata:
        address: redis.shop.svc:6379
        listName: jobs
        listLength: "4"
