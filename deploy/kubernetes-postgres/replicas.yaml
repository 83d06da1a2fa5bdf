apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: reknit
spec:
  replicas: 3
  podManagementPolicy: Parallel
  volumeClaimTemplates: null # a replica keeps nothing of its own
  template:
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: reknit
      containers:
        - name: reknit
          # It serves on until the cluster has stopped sending it requests.
          args: [serve, --host, 0.0.0.0, --log-format, json, --drain, "5"]
          env:
            - name: REKNIT_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: reknit-database, key: url}
      volumes:
        - name: data
          emptyDir: {}
