# Reknit beside the SigNoz of casting.yaml. Copy example.env to .env here and fill it in, then:
#   docker compose up --build --detach
#   docker compose run --rm apply
# For the gateway as well, list its providers in reknit.yaml, and add --profile gateway before `up`.
name: reknit

x-reknit: &reknit
  image: reknit:0.1.0
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  networks: [signoz-network]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  reknit:
    <<: *reknit
    restart: unless-stopped
    stop_grace_period: 30s
    ports: ["127.0.0.1:7318:7318"]
    environment:
      SIGNOZ_API_KEY: ${SIGNOZ_VIEWER_KEY:?give the key of a service account with the role signoz-viewer}
      REKNIT_AGENT_TOKEN: ${REKNIT_AGENT_TOKEN:?see example.env}
      REKNIT_WEBHOOK_TOKEN: ${REKNIT_WEBHOOK_TOKEN:?see example.env}
      REKNIT_VIEWER_TOKEN: ${REKNIT_VIEWER_TOKEN:?see example.env}
      REKNIT_OPERATOR_TOKEN: ${REKNIT_OPERATOR_TOKEN:?see example.env}
    volumes:
      - ./reknit.yaml:/etc/reknit/reknit.yaml:ro
      - data:/var/lib/reknit

  gateway:
    <<: *reknit
    profiles: [gateway]
    restart: unless-stopped
    # For TLS, mount a certificate and add --tls-cert and --tls-key.
    command: [gateway, --host, 0.0.0.0, --grace, "120"]
    stop_grace_period: 130s
    ports: ["127.0.0.1:7319:7319"]
    environment:
      REKNIT_URL: http://reknit:7318
      REKNIT_AGENT_TOKEN: ${REKNIT_AGENT_TOKEN:?see example.env}
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 7319), 5)"]
      start_period: 30s
    volumes:
      - ./reknit.yaml:/etc/reknit/reknit.yaml:ro
      - gateway:/var/lib/reknit # what has been spent today

  # Only this one, which runs for a moment, holds a key that can write.
  apply:
    <<: *reknit
    profiles: [setup]
    command: [signoz, apply]
    environment:
      SIGNOZ_API_KEY: ${SIGNOZ_ADMIN_KEY:-}
      REKNIT_WEBHOOK_TOKEN: ${REKNIT_WEBHOOK_TOKEN:?see example.env}
    volumes:
      - ./reknit.yaml:/etc/reknit/reknit.yaml:ro

networks:
  signoz-network:
    external: true

volumes:
  data:
  gateway:
