# It only observes until a live policy lists cures: see docs/configuration.md.
signoz:
  url: http://signoz-signoz-0:8080
  public_url: http://localhost:8080
  otlp: http://signoz-ingester:4318
  supervisor_url: http://reknit:7318
# Where the gateway may forward to: see docs/gateway.md. The supervisor does not use it.
providers:
  openai: {url: "https://api.openai.com/v1", key_env: OPENAI_API_KEY}
