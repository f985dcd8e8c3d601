# Each target installs what it needs into $(VENV). Julia and Enzyme go to hotloop's cache folder.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
JULIA_FILES = $(wildcard julia benchmarks/*.jl examples/*.jl clients/examples/*.jl docker/*.jl) tests/support/standins
# mypy checks for Python 3.10, but under that rule it can't parse the libraries of 3.12 and later.
MYPY_VERSION = $(shell $(BIN)/python -c 'import sys; v = sys.version_info[1]; print(f"--python-version=3.{v}" * (v > 11))')

# What `make check` runs: the compiler's core, fuse, and the mathematics of each built-in model.
QUICK_JULIA = ir operations/table trace/arrays bridge
QUICK_FUSE = $(addprefix tests/fuse/,graph lowering capture runtime test_calls.py test_layers.py \
	test_dispatching.py test_refusals.py test_random_programs.py)
QUICK_MODELS = tests/sac/test_maths.py tests/test_checkpoint.py tests/words/test_queries.py \
	tests/service/models/test_results.py tests/sb3/test_acting.py tests/project/test_docstrings.py

.PHONY: check check-python check-julia check-fuse check-models test-fuse test-others
.PHONY: demo test test-julia test-python test-slow test-long test-libjulia test-juliacall bench kernels lint format

demo: $(VENV)/.train
	$(BIN)/python examples/demo.py

# Two suites at a time, the longest first. Each prints when it ends.
test: $(VENV)/.dev
	$(MAKE) --jobs=2 --output-sync=target test-fuse test-others test-julia test-slow test-juliacall

# A verdict in under three minutes, once the Julia package is compiled.
check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(MAKE) --jobs=2 --output-sync=target check-fuse check-julia check-models

# Its Python part, which needs few packages, and so runs on every supported Python.
check-python: $(VENV)/.check
	HOTLOOP_HOST=libjulia $(BIN)/hotloop doctor
	$(MAKE) --jobs=2 --output-sync=target check-fuse check-models

check-julia: $(VENV)/.dev
	$(BIN)/python tests/support/julia_tests.py $(QUICK_JULIA)

check-fuse: $(VENV)/.check
	HOTLOOP_HOST=libjulia $(BIN)/python -m pytest -q -m "not slow" -k "not xla" $(QUICK_FUSE)

check-models: $(VENV)/.check
	HOTLOOP_HOST=libjulia $(BIN)/python -m pytest -q -m "not slow" -k "not xla" $(QUICK_MODELS)

test-julia: $(VENV)/.dev
	$(BIN)/python tests/support/julia_tests.py

test-python: test-slow test-libjulia test-juliacall

test-slow: $(VENV)/.dev
	HOTLOOP_HOST=libjulia $(BIN)/python -m pytest -m "slow and not long"

# Too long for CI on a slow machine. Run these before a release.
test-long: $(VENV)/.dev
	HOTLOOP_TEST_EFFORT=2 $(BIN)/python tests/support/julia_tests.py
	HOTLOOP_HOST=libjulia $(BIN)/python -m pytest -m long

test-libjulia: test-fuse test-others

test-fuse: $(VENV)/.dev
	HOTLOOP_HOST=libjulia $(BIN)/python -m pytest -m "not slow" tests/fuse

test-others: $(VENV)/.dev
	HOTLOOP_HOST=libjulia $(BIN)/python -m pytest -m "not slow" --ignore tests/fuse

test-juliacall: $(VENV)/.dev
	HOTLOOP_HOST=juliacall $(BIN)/python -m pytest -m "not slow and not host_independent" -k "not xla"

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks --write
	$(BIN)/python -m benchmarks zoo --write
	$(BIN)/python -m benchmarks shapes --peers jax --write
	$(BIN)/python -m benchmarks.start --write
	$(BIN)/python -m benchmarks.first_start --write
	$(BIN)/python -m benchmarks.costs --write
	$(BIN)/python -m benchmarks.xla_calls --write
	$(BIN)/python -m benchmarks.operations --write
	$(BIN)/python -m benchmarks.libraries --write
	$(BIN)/python -m benchmarks.learn --write
	$(BIN)/python -m benchmarks.scaling --write
	$(BIN)/python -m benchmarks.per_example --write

# Compiles for an H100, with no GPU. The plug-in has a folder of its own, so that no test loads it.
kernels: $(VENV)/.cuda-compiler
	PYTHONPATH=$(VENV)/cuda-compiler $(BIN)/python -m benchmarks.gpu_kernels --write

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(MYPY_VERSION)
	$(BIN)/fatou lint $(JULIA_FILES)
	$(BIN)/hadolint docker/Dockerfile
	$(BIN)/check-jsonschema --builtin-schema vendor.compose-spec docker/*.yaml
	$(BIN)/check-jsonschema --builtin-schema vendor.github-workflows .github/workflows/*.yml

format: $(VENV)/.dev
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[train]"
	touch $@

$(VENV)/.check: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[check]" --editable clients
	touch $@ $(VENV)/.train

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]" --editable clients
	touch $@ $(VENV)/.check $(VENV)/.train

$(VENV)/.cuda-compiler: $(VENV)/.dev
	version=$$($(BIN)/python -c "import jaxlib.version as v; print(v.__version__)") && \
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/cuda-compiler \
		jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12
	touch $@

# SBX brings many packages that nothing else needs.
$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet "sbx-rl>=0.28"
	touch $@
