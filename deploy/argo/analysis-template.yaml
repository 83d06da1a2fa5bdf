# An Argo Rollouts analysis that promotes a canary only once Reknit has proved it. See docs/rollouts.md.
# It needs Argo Rollouts 1.8 or later, and the Secret below in the Rollout's namespace.
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: reknit
spec:
  args:
    - name: service
    - name: release # the canary's service.version
    - name: environment
      value: default
    - name: margin
      value: "0.05"
    - name: url
      value: http://reknit.reknit.svc:7318
    - name: token
      valueFrom:
        secretKeyRef:
          name: reknit-operator
          key: token
  metrics:
    - name: verdict
      # The first request starts the comparison, and each later one gives the same comparison as it stands.
      provider:
        web:
          method: POST
          url: "{{args.url}}/api/v1/rollouts"
          headers:
            - key: Authorization
              value: "Bearer {{args.token}}"
            - key: Content-Type
              value: application/json
            - key: Reknit-User
              value: argo-rollouts
          body: >-
            {"service": "{{args.service}}", "environment": "{{args.environment}}",
            "change": {"kind": "release", "value": "{{args.release}}"},
            "margin": {{args.margin}}, "lasting": "23h", "reuse": true}
          jsonPath: "{$.verdict}"
      successCondition: result == "proved"
      failureCondition: result != nil && result != "proved"
      # With no verdict yet, neither holds. Argo calls that inconclusive, and these let it ask again, for a day.
      interval: 30s
      count: 2880
      inconclusiveLimit: 2880
      consecutiveSuccessLimit: 1
      failureLimit: 0
      consecutiveErrorLimit: 8 # enough for a restart of the supervisor
