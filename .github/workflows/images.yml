name: Images

on:
  push:
    branches: [main]
  pull_request:
    paths: ["docker/**", .dockerignore, .github/workflows/images.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda, reactant]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: HOTLOOP_TOKEN=unused docker compose -f docker/compose.yaml --profile "*" config --quiet
      # These runners have no GPU, so each back end runs on the CPU.
      - run: |
          docker build -f docker/Dockerfile --target ${{ matrix.target }} \
            --build-arg REACTANT_DEVICE=cpu -t hotloop .
      - name: Start with no network
        run: docker run --rm --network none --read-only --tmpfs /tmp --env HOTLOOP_DEVICE=cpu hotloop doctor
      - run: |
          python3 docker/check.py docker run --rm --read-only --tmpfs /tmp --cap-drop ALL \
            --env HOTLOOP_TOKEN --env HOTLOOP_DEVICE=cpu --volume state:/state \
            --publish 127.0.0.1:8000:8000 hotloop
