PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow lint docs bench

demo: $(VENV)/has-pandas
	$(BIN)/python examples/beetles.py demo.png

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

test-slow: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 -m slow

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/regression.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with one of its extras.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
