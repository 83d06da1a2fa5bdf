# It only observes until a live policy lists cures: see docs/configuration.md.
signoz:
  url: http://signoz-signoz-0:8080
  public_url: http://localhost:8080
  otlp: http://signoz-ingester:4318
  supervisor_url: http://reknit:7318
