PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo lab test lint test-long test-gpu test-models test-slow test-stacks benchmark

demo: .venv/.demo
	$(BIN)/python notebooks/run.py notebooks/quickstart.ipynb --page build/quickstart.html

lab: .venv/.lab
	$(BIN)/jupyter lab notebooks/quickstart.ipynb

test: .venv/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests of one file share a job, so each file stays with one worker.
test-long: .venv/.test
	$(BIN)/python -m pytest -n 2 --dist loadfile -m long

# This installs nothing, so that it runs offline: it uses .venv if there is one, and otherwise $(PYTHON).
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.real_gpu

test-models: .venv/.test
	$(BIN)/python -m pytest -m download

# These need Chromium on the PATH, and install the package in a clean environment.
test-slow: .venv/.test .venv/.browser
	$(BIN)/python -m pytest -m "browser or install"

test-stacks: test test-long
	.ci/test-stack colab
	.ci/test-stack oldest
	.ci/test-stack newest

benchmark: .venv/.test
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
