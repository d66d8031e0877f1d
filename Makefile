PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/demo.installed
	$(BIN)/python examples/text_classifier.py $(ARGS)

# The accelerator tests get a process of their own: the simulated device cannot be uninstalled.
test: lint
	$(BIN)/python -m pytest -q -n 2
	$(BIN)/python -m pytest -q tests/accelerator

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev.installed
	set -e; for name in correctness move split loader collate step; do $(BIN)/python benchmarks/$$name.py; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml $(wildcard requirements-*.txt) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements-$*.txt -e .
	touch $@
