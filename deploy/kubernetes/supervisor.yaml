apiVersion: v1
kind: Service
metadata:
  name: reknit
spec:
  selector:
    app.kubernetes.io/name: reknit
  ports:
    - name: http
      port: 7318
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: reknit
spec:
  replicas: 1 # two would each apply every cure; agents are unharmed while it restarts
  serviceName: reknit
  selector:
    matchLabels:
      app.kubernetes.io/name: reknit
  template:
    metadata:
      labels:
        app.kubernetes.io/name: reknit
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set REKNIT_* variables of their own
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: reknit
          image: reknit:0.1.0
          ports:
            - name: http
              containerPort: 7318
          env:
            - name: SIGNOZ_API_KEY
              valueFrom:
                secretKeyRef: {name: reknit, key: SIGNOZ_VIEWER_KEY}
            - name: REKNIT_AGENT_TOKEN
              valueFrom:
                secretKeyRef: {name: reknit, key: REKNIT_AGENT_TOKEN}
            - name: REKNIT_WEBHOOK_TOKEN
              valueFrom:
                secretKeyRef: {name: reknit, key: REKNIT_WEBHOOK_TOKEN}
            - name: REKNIT_VIEWER_TOKEN
              valueFrom:
                secretKeyRef: {name: reknit, key: REKNIT_VIEWER_TOKEN}
            - name: REKNIT_OPERATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: reknit, key: REKNIT_OPERATOR_TOKEN}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/reknit, readOnly: true}
            - {name: data, mountPath: /var/lib/reknit}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap:
            name: reknit
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 2Gi
