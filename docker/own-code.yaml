# Serves your own models and losses, from a folder that is mounted at /app. Add it to compose.yaml:
#
#     HOTLOOP_APP=$PWD/examples HOTLOOP_SERVE="--model agent=served_agent:make" \
#         docker compose -f docker/compose.yaml -f docker/own-code.yaml up --build --wait cpu

x-own-code: &own-code
  command: serve --host 0.0.0.0 --state-dir /state ${HOTLOOP_SERVE:?Set HOTLOOP_SERVE to --model and --loss options}
  volumes:
    - ${HOTLOOP_APP:?Set HOTLOOP_APP to the full path of the folder that holds your code}:/app:ro

services:
  cuda: *own-code
  cpu: *own-code
  reactant: *own-code
