PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_VENV ?= .venv-cuda

.PHONY: demo test test-cuda lint bench

demo: $(VENV)/demo.installed
	$(BIN)/python examples/text_classifier.py $(ARGS)

# The accelerator tests get a process of their own: the simulated device cannot be uninstalled.
test: lint
	$(BIN)/python -m pytest -q -n 2
	$(BIN)/python -m pytest -q tests/accelerator

# torch's CUDA build on a stand-in for the runtime (tests/drycuda). It needs Linux and about 6 GB of disk, but no card.
test-cuda: $(CUDA_VENV)/cuda.installed
	$(CUDA_VENV)/bin/python -m tests.drycuda -m pytest -q -n 2 --dist loadfile tests/cuda tests/accelerator

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev.installed
	set -e; for name in correctness move split loader collate step; do $(BIN)/python benchmarks/$$name.py; done

$(VENV)/bin/python $(CUDA_VENV)/bin/python: %/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/%.installed: pyproject.toml $(wildcard requirements-*.txt) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements-$*.txt -e .
	touch $@

$(CUDA_VENV)/cuda.installed: pyproject.toml requirements-cuda.txt requirements-test.txt | $(CUDA_VENV)/bin/python
	$(CUDA_VENV)/bin/python -m pip install --quiet -r requirements-cuda.txt -e .
	touch $@
