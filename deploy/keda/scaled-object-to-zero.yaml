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
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
  # Apart, and not in one formula: KEDA takes a formula for inactive while any trigger gives an error, so a full queue
  # would wake no worker while Reknit is down or holds. So a hold does not stop the queue's trigger.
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
