# Each target sets up what it needs in $(VENV). To choose the torch: make test TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv

BIN := $(VENV)/bin
NATIVE := $(shell find csrc python_tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test test-quick test-sanitized bench lint format
.PHONY: dist check-wheel check-bare gpu-check wheelhouse FORCE

demo: $(VENV)/.installed
	$(BIN)/oversquash demo

test: $(VENV)/.installed
	$(BIN)/pytest

test-quick: $(VENV)/.installed
	$(BIN)/pytest --ignore python_tests/simulator

test-sanitized: $(VENV)/.installed
	$(BIN)/pytest python_tests/simulator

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

# Each of TORCHES is a version, or a virtual environment that has one. See docs/install.md.
TORCHES ?= 2.11.0 2.13.0 2.14.1
dist:
	$(PYTHON) scripts/check_install.py dist

check-wheel:
	$(PYTHON) scripts/check_install.py wheel $(TORCHES)

check-bare:
	$(PYTHON) scripts/check_install.py bare $(lastword $(TORCHES))

# Offline, with the torch that $(PYTHON) already has. See docs/cuda.md.
gpu-check:
	$(PYTHON) python_tests/gpu_check.py

# The build and test tools, for a GPU machine that has no network.
WHEEL_PYTHON ?= 3.12
wheelhouse:
	$(PYTHON) -m pip download --dest wheelhouse --only-binary=:all: --python-version $(WHEEL_PYTHON) \
		scikit-build-core pybind11 pytest pytest-benchmark hypothesis

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: FORCE | $(BIN)/pip
	@echo '$(TORCH)' | cmp -s - $@ || { $(BIN)/pip install '$(TORCH)' && echo '$(TORCH)' > $@; }

# Rewritten only when a choice changes, so that only then is the binary built again.
CHOICES := $(OVERSQUASH_CUDA) $(OVERSQUASH_OPENMP) $(CUDAARCHS)
$(VENV)/.choices: FORCE | $(BIN)/pip
	@echo '$(CHOICES)' | cmp -s - $@ || echo '$(CHOICES)' > $@

# The binary does not link torch, so another torch needs no new build.
SOURCES := pyproject.toml CMakeLists.txt $(filter csrc/%,$(NATIVE))
$(VENV)/.installed: $(VENV)/.choices $(SOURCES) | $(VENV)/.torch
	$(BIN)/pip install --editable '.[test,lint]'
	@touch $@
