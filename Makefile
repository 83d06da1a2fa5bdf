PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --constraint constraints.txt
NODE_TESTS := tests/evidence/node tests/gateway/node
SEPARATE := tests/frameworks/separate

.PHONY: demo test lint installs frameworks reference

demo: .venv/demo-installed
	$(BIN)/reknit demo

test: .venv/test-installed $(if $(shell command -v npm),$(NODE_TESTS:=/node_modules))
	$(BIN)/pytest -n 3 --dist loadgroup $(TEST_OPTIONS)

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/reference.md and docs/commands.md, from the docstrings.
reference: .venv/test-installed
	$(BIN)/python -m testkit.reference

# Both distributions, installed outside the checkout: from wheels, from git, and with their lowest versions.
installs: .venv/test-installed
	$(BIN)/pytest -n 2 packaging/checks

# CrewAI, ADK, Strands, smolagents and LlamaIndex, in an environment of their own, since they need older libraries.
frameworks: .venv/frameworks/installed
	.venv/frameworks/bin/pytest -n 2 $(SEPARATE) $(TEST_OPTIONS)
	PYTHONPATH=.venv/frameworks/openai-1 .venv/frameworks/bin/pytest $(SEPARATE)/test_openai.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --editable .
	touch $@

.venv/test-installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --compile-bytecode --editable '.[dev]'
	touch $@

.venv/frameworks/installed: pyproject.toml $(SEPARATE)/requirements.txt $(SEPARATE)/constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable . \
		--requirement $(SEPARATE)/requirements.txt --constraint $(SEPARATE)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(@D) --target $(@D)/openai-1 --no-deps openai==1.109.1
	touch $@

%/node_modules: %/package.json
	cd $* && npm install --silent --ignore-scripts --no-package-lock --no-audit --no-fund
	touch $@
