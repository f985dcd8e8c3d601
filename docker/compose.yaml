# HOTLOOP_TOKEN=… docker compose -f docker/compose.yaml up --build --wait [cuda | cpu | reactant]
# The three share a port and a state volume, so run one at a time.
name: hotloop

x-service: &service
  environment:
    HOTLOOP_TOKEN: ${HOTLOOP_TOKEN:?Set HOTLOOP_TOKEN to a secret that clients will send}
  ports:
    - ${HOTLOOP_PUBLISH:-127.0.0.1:8000}:8000
  volumes:
    - state:/state
  read_only: true
  tmpfs:
    - /tmp:exec,mode=1777  # Julia loads what it compiles there, should the reactant image need to.
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true
  restart: unless-stopped
  # Time to store large models, and for a longer --max-shutdown-seconds than the default.
  stop_grace_period: 10m

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - driver: nvidia
          count: 1
          capabilities: [gpu]

services:
  cuda:
    <<: *service
    build:
      <<: *build
      target: cuda
    deploy: *gpu

  cpu:
    <<: *service
    profiles: [cpu]
    build:
      <<: *build
      target: cpu

  reactant:
    <<: *service
    profiles: [reactant]
    build:
      <<: *build
      target: reactant
    deploy: *gpu

volumes:
  state:
