# SigNoz, for SigNoz's Foundry: `foundryctl cast -f deploy/casting.yaml`.
# It publishes 8080, 4317, 4318 and 8000 on every interface, so keep the machine behind a firewall.
apiVersion: v1alpha1
kind: Installation
metadata:
  name: signoz
spec:
  deployment:
    mode: docker
    flavor: compose
  signoz:
    spec:
      image: signoz/signoz:v0.138.0
  ingester:
    spec:
      image: signoz/signoz-otel-collector:v0.144.6
  telemetrystore:
    spec:
      image: clickhouse/clickhouse-server:25.12.5
  telemetrykeeper:
    spec:
      image: clickhouse/clickhouse-keeper:25.12.5
  metastore:
    spec:
      image: postgres:16.10
  mcp:
    spec:
      enabled: true
      image: signoz/signoz-mcp-server:v0.13.0
