apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reknit
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: reknit
