PYTHON ?= python3
TORCH ?= 2.13.0
# Another release of torch gets an environment of its own: make test TORCH=2.16.0
VENV ?= .venv$(if $(filter-out 2.13.0,$(TORCH)),-$(TORCH))
BIN := $(VENV)/bin
# The imitated GPUs need the Triton that goes with torch. Only its builds for CUDA ask for that themselves.
TRITON := $(if $(filter 2.13.0,$(TORCH)),triton==3.7.0)
BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/shardwise/comm/core/*)
PYTEST := $(BIN)/python -m pytest -q --numprocesses=2 --dist=loadfile

# Without cached bytecode, every rank that starts would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-conformance test-oldest test-gpu test-clusters test-installs lint benchmark

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev
	$(PYTEST) --quick

test-full: $(VENV)/installed-dev
	$(PYTEST)

# Every entry of PyTorch's OpInfo database: as it is, on empty and one-element tensors, and with variable sizes.
test-conformance: $(VENV)/installed-dev
	$(BIN)/python tests/conformance/run.py
	$(BIN)/python tests/conformance/run.py --degenerate --samples 4
	$(BIN)/python tests/conformance/run.py --symbolic

# `make test` with each dependency at the floor that pyproject.toml gives it. Later PyArrows need NumPy 2.
test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH=2.11.0 \
		FLOORS="'pyarrow<22' $$(grep -v '^requires' pyproject.toml | grep -oE '[a-z-]+>=[0-9.]+' | sed 's/>=/==/' | sort -u | xargs)"

# With the torch that $(PYTHON) has, since a machine with GPUs often has no network.
test-gpu:
	PYTHONPATH=src:tests:benchmarks$(if $(PYTHONPATH),:$(PYTHONPATH)) $(PYTHON) tests/gpu/run.py

# Needs root and iproute2.
test-clusters: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet 'ray[train]'
	CLUSTERS=1 $(BIN)/python -m pytest -q tests/clusters

# One kind only: make test-installs INSTALLERS=conda
test-installs:
	$(PYTHON) tests/installs.py $(TORCH) $(INSTALLERS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/installed
	$(BIN)/python benchmarks/steps.py wide long token

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Most of torch's modules are never imported, so compiling them all at install would only add a minute.
$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile torch==$(TORCH) --editable .
	touch $@

$(VENV)/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile torch==$(TORCH) $(TRITON) $(FLOORS) --editable '.[dev]'
	touch $@ $(VENV)/installed
