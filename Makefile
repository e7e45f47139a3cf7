PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A CPU with narrower vectors than this one, if this one has AVX-512.
NARROW_CPU ?= $(shell grep -qsw avx512f /proc/cpuinfo && echo x86-64-v3)

.PHONY: run test test-quick pytest test-slow test-narrow test-ptx test-oldest test-arm test-windows \
	lint docs bench conformance gpu fuzz format

run: $(VENV)/.base
	$(BIN)/python -m thunkline.example

test: PTX_TESTS = compiled and not slow
test: lint pytest $(if $(shell command -v cc),test-ptx) $(if $(NARROW_CPU),test-narrow)

# The repository's root is a package, which pytest would import unless told where to stop.
pytest: $(VENV)/.dev
	$(BIN)/pytest tests --confcutdir=tests --numprocesses=auto --maxprocesses=4 --dist=worksteal -m "not slow"
	$(BIN)/pytest bench --confcutdir=bench --numprocesses=auto --maxprocesses=4 --benchmark-disable -m "not slow"

# A telling part of the tests, for about a minute. A cache that outlives the run spares compiling.
QUICK_TESTS = test_models.py graph/conversion graph/passes graph/tracing/test_tracing.py \
	graph/autodiff/test_loops.py graph/onnx_import/test_operators.py engine/api/test_executable.py \
	engine/cuda/test_calls.py engine/jit engine/schedule ort/test_session.py
test-quick: $(VENV)/.dev
	THUNKLINE_CACHE_DIR=$(CURDIR)/build/cache $(BIN)/pytest $(addprefix tests/,$(QUICK_TESTS)) --confcutdir=tests \
		--numprocesses=auto --maxprocesses=4 --dist=worksteal -m "not slow"

# The few long tests that `make test` leaves out.
test-slow: $(VENV)/.dev
	$(BIN)/pytest tests --confcutdir=tests --numprocesses=auto --maxprocesses=4 --dist=worksteal -m slow

# The tests that depend on the width of a vector, compiled for AVX2.
test-narrow: $(VENV)/.dev
	NUMBA_CPU_NAME=$(or $(NARROW_CPU),x86-64-v3) $(BIN)/pytest tests --confcutdir=tests -m vector_width \
		--numprocesses=auto --maxprocesses=4 --dist=worksteal

# The CUDA tests on the PTX that a GPU would get, translated to C. It needs a C compiler.
test-ptx: $(VENV)/.dev
	THUNKLINE_TEST_PTX=1 $(BIN)/pytest tests/engine/cuda --confcutdir=tests --numprocesses=auto \
		--maxprocesses=4 --dist=worksteal -m "$(PTX_TESTS)"

# The tests on the oldest release of each dependency that setup.cfg allows.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --resolution lowest-direct --editable ".[dev]"
	touch .venv-oldest/.dev
	$(MAKE) pytest VENV=.venv-oldest

# A part of the tests on Arm Linux under QEMU, or on Windows under Wine. TESTS= chooses others.
test-arm test-windows: test-%: $(VENV)/.dev
	cd tests && $(abspath $(BIN))/python -m support.emulators $* $(TESTS)

# mypy names a package after its folder, so it gets a link with the right name.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/link && ln -sfn "$(CURDIR)" $(VENV)/link/thunkline
	cd $(VENV)/link && ../bin/mypy --config-file thunkline/pyproject.toml -p thunkline

# The manual as a site, in build/site. A broken link fails it. `mkdocs serve` adds search.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# Runs the gates, and rewrites the figures of the README and docs/performance.md.
bench: $(VENV)/.dev
	$(BIN)/pytest bench --confcutdir=bench --benchmark-columns=median,iqr,rounds --benchmark-sort=name \
		--timeout=1800 --publish=build/figures.json $(if $(INSTANCES),--instances=$(INSTANCES)) \
		$(if $(NPBENCH),--npbench=$(NPBENCH)) $(if $(PROGRAMS),--programs=$(PROGRAMS)) $(PYTEST_FLAGS)

# Holds all of ONNX's node cases to tests/node_cases.txt. UPDATE=1 rewrites that and docs/operators.md.
conformance: $(VENV)/.dev
	$(BIN)/python tests/support/conformance.py $(if $(UPDATE),--update)

# For a machine with a GPU. It first names all that is missing, and writes one report.
# STAGES may also have `sanitizer`. WHEELS=FOLDER installs wheels beside the project.
STAGES ?= tests gates
REPORT ?= gpu-report.txt
gpu:
	$(PYTHON) tests/support/gpu.py $(STAGES) --report=$(REPORT) $(if $(WHEELS),--wheels=$(WHEELS)) $(PYTEST_FLAGS)

fuzz: $(VENV)/.dev
	cd tests && $(abspath $(BIN))/python -m support.source_fuzzing $(FUZZ_FLAGS)
	cd tests && $(abspath $(BIN))/python -m support.gradient_fuzzing $(FUZZ_FLAGS)
	cd tests && THUNKLINE_VERIFY=1 $(abspath $(BIN))/python -m support.loop_fuzzing $(FUZZ_FLAGS)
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

$(VENV)/.docs: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[docs]"
	touch $@ $(VENV)/.base

# PyTorch is pinned, so that pip takes a build for the CPU where it has been given one.
$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev,torch]" torch==2.13.0
	touch $@ $(VENV)/.base $(VENV)/.docs
