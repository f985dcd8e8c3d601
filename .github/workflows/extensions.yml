# The extensions' packages come from Julia's registry, and their tests are skipped without them.
name: Extensions

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # The packages are released often.
  workflow_dispatch:

permissions:
  contents: read

env:
  HOTLOOP_TEST_EXTENSIONS: required

jobs:
  julia:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        julia: ["1.10", "1.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: julia-actions/setup-julia@v2
        with:
          version: ${{ matrix.julia }}
      - uses: julia-actions/cache@v2
      - name: Install the packages beside HotLoop
        run: |
          julia --project="$RUNNER_TEMP/project" -e '
            using Pkg
            Pkg.develop(path = "julia")
            Pkg.add(["DifferentiationInterface", "Enzyme", "Optimisers", "Reactant"])'
      - run: julia --project="$RUNNER_TEMP/project" julia/test/runtests.jl extensions

  python:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Reactant can't load in Julia 1.12 beside this system's OpenSSL 3.0.
      - uses: julia-actions/setup-julia@v2
        with:
          version: "1.11"
      - uses: julia-actions/cache@v2
      - run: pip install . jax pytest
      - name: Install both packages beside PythonCall
        run: |
          julia --project="$RUNNER_TEMP/project" docker/reactant.jl \
            "$(python -c 'import importlib.metadata as m; print(m.version("juliacall"))')" \
            julia/Project.toml
      - run: PYTHON_JULIACALL_PROJECT="$RUNNER_TEMP/project" python -m pytest tests/test_reactant.py
        env:
          HOTLOOP_HOST: juliacall
