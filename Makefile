PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint bench conformance gpu fuzz format

run: $(VENV)/.base
	$(BIN)/python -m thunkline.example

# The repository's root is a package, which pytest would import unless told where to stop.
test: lint
	$(BIN)/pytest tests --confcutdir=tests --numprocesses=auto --maxprocesses=4 --dist=worksteal
	$(BIN)/pytest bench --confcutdir=bench --benchmark-disable -m "not slow"

# mypy names a package after its folder, so it gets a link with the right name.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/link && ln -sfn "$(CURDIR)" $(VENV)/link/thunkline
	cd $(VENV)/link && ../bin/mypy --config-file thunkline/pyproject.toml -p thunkline

bench: $(VENV)/.dev
	$(BIN)/pytest bench --confcutdir=bench --benchmark-columns=median,iqr,rounds --benchmark-sort=name \
		$(if $(INSTANCES),--instances=$(INSTANCES))

# Runs all of ONNX's node cases, and writes docs/operators.md.
conformance: $(VENV)/.dev
	$(BIN)/python tests/support/conformance.py

# For a machine with a GPU, numba-cuda, CuPy, PyTorch and pytest-benchmark. It installs nothing.
gpu: export NUMBA_ENABLE_CUDASIM = 0
gpu: export PYTHONPATH = $(CURDIR)/.link
gpu: export THUNKLINE_CACHE_DIR ?= $(CURDIR)/.link/cache
gpu:
	mkdir -p .link && ln -sfn "$(CURDIR)" .link/thunkline
	$(PYTHON) -m pytest tests/engine/cuda --confcutdir=tests $(PYTEST_FLAGS)
	$(PYTHON) -m pytest bench/test_gpu.py --confcutdir=bench --benchmark-columns=median

fuzz: $(VENV)/.dev
	cd tests && THUNKLINE_VERIFY=1 $(abspath $(BIN))/python -m support.fuzzing $(FUZZ_FLAGS)
	cd tests && THUNKLINE_VERIFY=1 $(abspath $(BIN))/python -m support.mutations $(FUZZ_FLAGS)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.base
