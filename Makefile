# Each target sets up what it needs in $(VENV). To choose the torch: make test TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv

# Only for the card that is present. Without one, for the two whose machine code the tests read.
ARCHITECTURES := $(or $(CUDAARCHS),$(shell nvidia-smi -L >/dev/null 2>&1 && echo native),80-real;90-real)
# Python then compiles each module that is used, once. pip would compile them all.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
PIP := $(BIN)/pip install --no-compile
# Idle OpenMP threads must sleep, or they spin on another worker's core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
NATIVE := $(shell find csrc python_tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test test-quick test-oldest-pyg test-sanitized bench lint format docs
.PHONY: dist check-wheel check-bare gpu-check wheelhouse FORCE

demo: $(VENV)/.built
	$(BIN)/oversquash demo

test: $(VENV)/.installed
	$(PYTEST)

test-quick: $(VENV)/.installed
	$(PYTEST) -m 'not long'

# The layers again, beside the oldest PyG that pyproject.toml allows.
OLDEST_PYG := $(shell sed -n 's/^pyg = .*>=\([0-9.]*\).*/\1/p' pyproject.toml)
test-oldest-pyg: $(VENV)/.installed
	test -d $(VENV)/pyg-$(OLDEST_PYG) || \
		$(PIP) --no-deps --target $(VENV)/pyg-$(OLDEST_PYG) torch-geometric==$(OLDEST_PYG)
	PYTHONPATH=$(abspath $(VENV))/pyg-$(OLDEST_PYG) $(PYTEST) -k 'not compile and not autocast' \
		python_tests/pyg/test_every_layer.py python_tests/pyg/test_accelerate.py

test-sanitized: $(VENV)/.installed
	$(PYTEST) python_tests/simulator

bench: $(VENV)/.installed
	$(BIN)/pytest benchmarks

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE)

# mkdocstrings wraps long signatures with the ruff that it finds on PATH.
docs: $(VENV)/.installed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build --strict

# Each of TORCHES is a version, or a virtual environment that has one. See CONTRIBUTING.md.
TORCHES ?= 2.11.0 2.13.0 2.14.1
dist:
	$(PYTHON) scripts/check_install.py dist

check-wheel:
	$(PYTHON) scripts/check_install.py wheel $(TORCHES)

check-bare:
	$(PYTHON) scripts/check_install.py bare $(lastword $(TORCHES))

# Offline, with the torch that $(PYTHON) already has. See CONTRIBUTING.md.
gpu-check:
	$(PYTHON) python_tests/gpu_check.py

# The build and test tools, for a GPU machine that has no network.
WHEEL_PYTHON ?= 3.12
wheelhouse:
	$(PYTHON) -m pip download --dest wheelhouse --only-binary=:all: --python-version $(WHEEL_PYTHON) \
		scikit-build-core pybind11 pytest pytest-benchmark pytest-xdist hypothesis

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: FORCE | $(BIN)/pip
	@echo '$(TORCH)' | cmp -s - $@ || { $(PIP) '$(TORCH)' && echo '$(TORCH)' > $@; }

# Rewritten only when a choice changes, so that only then is the binary built again.
CHOICES := $(OVERSQUASH_CUDA) $(OVERSQUASH_OPENMP) $(ARCHITECTURES)
$(VENV)/.choices: FORCE | $(BIN)/pip
	@echo '$(CHOICES)' | cmp -s - $@ || echo '$(CHOICES)' > $@

# The binary does not link torch, so another torch needs no new build. The build tools and the
# build folder stay, so an edit compiles only what it touched.
SOURCES := pyproject.toml CMakeLists.txt $(filter csrc/%,$(NATIVE))
INSTALL := PATH="$(abspath $(BIN)):$$PATH" CUDAARCHS='$(ARCHITECTURES)' $(PIP) \
	--no-build-isolation --config-settings=build-dir=$(VENV)/build --editable
$(VENV)/.built: $(VENV)/.choices $(SOURCES) | $(VENV)/.torch
	$(PIP) 'scikit-build-core>=0.11' 'pybind11>=2.13' 'cmake>=3.24' ninja
	$(INSTALL) '.[pyg]'
	@touch $@

$(VENV)/.tools: pyproject.toml | $(VENV)/.built
	$(INSTALL) '.[test,lint]'
	@touch $@

$(VENV)/.installed: $(VENV)/.built $(VENV)/.tools
	@touch $@
