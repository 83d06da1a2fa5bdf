PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --constraint constraints.txt
NODE_TESTS := tests/evidence/node

.PHONY: demo test lint installs

demo: .venv/demo-installed
	$(BIN)/reknit demo

test: .venv/test-installed $(if $(shell command -v npm),$(NODE_TESTS)/node_modules)
	$(BIN)/pytest -n 3 --dist loadgroup $(TEST_OPTIONS)

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Both distributions, installed outside the checkout: from wheels, from git, and with their lowest versions.
installs: .venv/test-installed
	$(BIN)/pytest -n 2 packaging/checks

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --editable .
	touch $@

.venv/test-installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --compile-bytecode --editable '.[dev]'
	touch $@

$(NODE_TESTS)/node_modules: $(NODE_TESTS)/package.json
	cd $(NODE_TESTS) && npm install --silent --ignore-scripts --no-package-lock --no-audit --no-fund
	touch $@
