PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --constraint constraints.txt
NODE_TESTS := tests/evidence/node

.PHONY: demo test lint plain-install

demo: .venv/demo-installed
	$(BIN)/reknit demo

test: .venv/test-installed $(if $(shell command -v npm),$(NODE_TESTS)/node_modules)
	$(BIN)/pytest -n 3 --dist loadgroup

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A wheel with no extras, outside the checkout, must run the demo.
plain-install: $(BIN)/uv
	folder=$$(mktemp -d) && trap 'rm -rf $$folder' EXIT && \
	$(BIN)/uv build --quiet --wheel --out-dir $$folder && \
	$(PYTHON) -m venv --without-pip $$folder/venv && \
	$(INSTALL) --python $$folder/venv $$folder/*.whl && \
	cd $$folder && venv/bin/reknit demo --fault tool_errors --rate 20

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
