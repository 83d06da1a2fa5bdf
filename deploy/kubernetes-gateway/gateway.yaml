apiVersion: v1
kind: Service
metadata:
  name: reknit-gateway
spec:
  selector:
    app.kubernetes.io/name: reknit-gateway
  sessionAffinity: ClientIP # a run's calls must reach one gateway
  ports:
    - name: https
      port: 7319
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reknit-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: reknit-gateway
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reknit-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: reknit-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: reknit-gateway
      annotations: # the scraper must send the agent token
        prometheus.io/scrape: "true"
        prometheus.io/scheme: https
        prometheus.io/port: "7319"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set REKNIT_* variables of their own
      terminationGracePeriodSeconds: 140 # --drain, --grace, and time to send the last telemetry
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gateway
          image: reknit:0.1.0
          args:
            - gateway
            - --host=0.0.0.0
            - --log-format=json
            - --drain=10
            - --grace=120
            - --tls-cert=/run/tls/tls.crt
            - --tls-key=/run/tls/tls.key
          ports:
            - name: https
              containerPort: 7319
          env:
            - {name: REKNIT_URL, value: "http://reknit:7318"}
            - {name: REKNIT_AGENT_TOKEN_FILE, value: /run/reknit/agent}
            - name: OPENAI_API_KEY
              valueFrom:
                secretKeyRef: {name: reknit, key: OPENAI_API_KEY}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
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
            - {name: token, mountPath: /run/reknit, readOnly: true}
            - {name: tls, mountPath: /run/tls, readOnly: true}
            - {name: home, mountPath: /var/lib/reknit}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap:
            name: reknit
        - name: token
          secret:
            secretName: reknit
            defaultMode: 0440
            items:
              - {key: REKNIT_AGENT_TOKEN, path: agent}
        - name: tls
          secret:
            secretName: reknit-gateway-tls
            defaultMode: 0440
        - name: home # the supervisor keeps what has been spent
          emptyDir: {}
        - name: tmp
          emptyDir: {}
