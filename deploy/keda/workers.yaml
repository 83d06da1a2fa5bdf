# An example of agent workers: put your own image and service name in it.
# kubectl create secret generic reknit-tokens --from-literal=agent=... --from-literal=viewer=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop-workers
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shop-workers
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shop-workers
    spec:
      terminationGracePeriodSeconds: 300 # longer than a run: scaling down may pick a busy worker
      containers:
        - name: agent
          image: shop-agent:1.0.0
          env:
            - name: REKNIT_URL
              value: http://reknit.reknit.svc:7318
            - name: REKNIT_AGENT_TOKEN
              valueFrom:
                secretKeyRef: {name: reknit-tokens, key: agent}
        # KEDA takes the scaler's token from a container of this pod. This one does nothing else,
        # so that the agent, whose tools a prompt can steer, never holds a token that reads every run.
        - name: scaler-token
          image: registry.k8s.io/pause:3.10
          env:
            - name: REKNIT_VIEWER_TOKEN
              valueFrom:
                secretKeyRef: {name: reknit-tokens, key: viewer}
          resources:
            requests: {cpu: 1m, memory: 4Mi}
