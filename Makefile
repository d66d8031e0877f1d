PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_VENV ?= .venv-cuda
WILD_VENV ?= .venv-wild

.PHONY: demo test test-cuda test-wild lint bench bench-cost

demo: $(VENV)/demo.installed
	$(BIN)/python examples/text_classifier.py $(ARGS)

# The accelerator tests get a process of their own: the simulated device cannot be uninstalled.
test: lint
	$(BIN)/python -m pytest -q -n 2
	$(BIN)/python -m pytest -q tests/accelerator

# torch's CUDA build on a stand-in for the runtime (tests/drycuda). It needs Linux and about 6 GB of disk, but no card.
test-cuda: $(CUDA_VENV)/cuda.installed
	$(CUDA_VENV)/bin/python -m tests.drycuda -m pytest -q -n 2 --dist loadfile tests/cuda tests/accelerator

# Batches that real libraries collate. See tools/install-wild for what it needs.
test-wild: $(WILD_VENV)/wild.installed
	LD_LIBRARY_PATH=$(abspath $(WILD_VENV))/conda/libstdcxx/lib $(WILD_VENV)/bin/python -m pytest -q tests/wild

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev.installed
	set -e; for name in correctness move own_to split loader dataset_loader stream route step; do $(BIN)/python benchmarks/$$name.py; done

# A model of the copy path's cost on CUDA. It needs no card.
bench-cost: $(CUDA_VENV)/cuda.installed
	$(CUDA_VENV)/bin/python -m tests.drycuda benchmarks/cost.py

$(VENV)/bin/python $(CUDA_VENV)/bin/python: %/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/%.installed: pyproject.toml requirements-demo.txt requirements-dev.txt requirements-test.txt requirements-streams.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements-$*.txt -e .
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet --no-deps -r requirements-streams.txt)
	touch $@

$(WILD_VENV)/wild.installed: requirements-wild.txt tools/install-wild $(VENV)/dev.installed
	tools/install-wild $(WILD_VENV) $(BIN)/python
	touch $@

$(CUDA_VENV)/cuda.installed: pyproject.toml requirements-cuda.txt requirements-test.txt | $(CUDA_VENV)/bin/python
	$(CUDA_VENV)/bin/python -m pip install --quiet -r requirements-cuda.txt -e .
	touch $@
