PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/demo-installed
	$(BIN)/reknit demo

test: .venv/test-installed
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/test-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
