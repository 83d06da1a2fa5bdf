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
    - name: grpc
      port: 7317
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: reknit
spec:
  replicas: 1 # more need one database: see ../kubernetes-postgres. Agents are unharmed while it restarts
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
          args: [serve, --host, 0.0.0.0, --log-format, json]
          ports:
            - name: http
              containerPort: 7318
            - name: grpc
              containerPort: 7317
          env:
            - name: SIGNOZ_API_KEY
              valueFrom:
                secretKeyRef: {name: reknit, key: SIGNOZ_VIEWER_KEY}
            # As files, so that a change to the secret needs no restart.
            - {name: REKNIT_AGENT_TOKEN_FILE, value: /run/reknit/agent}
            - {name: REKNIT_WEBHOOK_TOKEN_FILE, value: /run/reknit/webhook}
            - {name: REKNIT_VIEWER_TOKEN_FILE, value: /run/reknit/viewer}
            - {name: REKNIT_OPERATOR_TOKEN_FILE, value: /run/reknit/operator}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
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
            - {name: tokens, mountPath: /run/reknit, readOnly: true}
            - {name: data, mountPath: /var/lib/reknit}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap:
            name: reknit
        - name: tokens
          secret:
            secretName: reknit
            defaultMode: 0440
            items:
              - {key: REKNIT_AGENT_TOKEN, path: agent}
              - {key: REKNIT_WEBHOOK_TOKEN, path: webhook}
              - {key: REKNIT_VIEWER_TOKEN, path: viewer}
              - {key: REKNIT_OPERATOR_TOKEN, path: operator}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 2Gi # for state alone; without SigNoz, make it larger than max_store_size
