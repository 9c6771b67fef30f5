PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint gpu-check

test: .venv/.installed
	$(BIN)/python -m pytest

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing: it uses the Python that already has CuPy. docs/gpu-check.md lists its OPTIONS.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(OPTIONS)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[test,test-cuda,lint]'
	touch $@
