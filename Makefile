PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest -n 2 --dist loadfile

.PHONY: demo lab test lint test-slow test-stacks benchmark

demo: .venv/.demo
	$(BIN)/python notebooks/run.py notebooks/quickstart.ipynb --page build/quickstart.html

lab: .venv/.lab
	$(BIN)/jupyter lab notebooks/quickstart.ipynb

test: .venv/.test
	$(BIN)/python $(PYTEST)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These download pretrained models, drive Chromium, and install the package in clean environments.
test-slow: .venv/.test .venv/.browser
	$(BIN)/python -m pytest -m "download or browser or install"

test-stacks: test
	.ci/test-stack colab
	.ci/test-stack newest

benchmark: .venv/.test
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
