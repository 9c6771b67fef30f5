PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/.for-demo
	$(BIN)/cugemm-run
	@echo "The labelled picture is $$PWD/synthetic_pred.jpg"
	@echo "Try your own: $(BIN)/cugemm-run photo.jpg"

# One worker a core, so BLAS threads would only spin against each other.
test: .venv/.for-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.for-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing: it uses the Python that already has CuPy. docs/gpu-check.md lists its OPTIONS.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(OPTIONS)

# Each target installs only what it needs. PyTorch's default build for Linux is several GB, so it
# comes with the linters, which read its types. Until then, the tests of training skip.
.venv/.for-demo: PACKAGE := .
.venv/.for-test: PACKAGE := .[test,test-cuda]
.venv/.for-lint: PACKAGE := .[test,test-cuda,test-train,lint]
.venv/.for-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '$(PACKAGE)'
	touch $@
