# One worker for every four runs under way. It has no `fallback`, which would undo a hold: see docs/keda.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: shop-workers
spec:
  scaleTargetRef:
    name: shop-workers
    envSourceContainerName: scaler-token
  minReplicaCount: 1
  maxReplicaCount: 20
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60 # time for a loop to become an incident, before it adds workers
  triggers:
    - type: external
      metadata:
        scalerAddress: reknit.reknit.svc:7317
        tokenFromEnv: REKNIT_VIEWER_TOKEN
        service: shop
        measure: runs_under_way
        targetValue: "4"
