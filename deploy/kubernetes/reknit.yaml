# It only observes until a live policy lists cures: see docs/configuration.md.
# The addresses are those of SigNoz's Helm chart, released as "signoz" in the namespace "signoz".
signoz:
  url: http://signoz.signoz.svc:8080
  otlp: http://signoz-otel-collector.signoz.svc:4318
  supervisor_url: http://reknit.reknit.svc:7318
# Where the gateway may forward to: see docs/gateway.md. The supervisor does not use it.
providers:
  openai: {url: "https://api.openai.com/v1", key_env: OPENAI_API_KEY}
