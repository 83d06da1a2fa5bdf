# Reknit beside the SigNoz of casting.yaml. Copy example.env to .env here and fill it in, then:
#   docker compose up --build --detach
#   docker compose run --rm apply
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
