# Each target sets up what it needs in .venv.
PYTHON ?= python3
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = Why is the sky blue?
BIN := .venv/bin

.PHONY: run test test-slow test-llamacpp lint bench

# Passed through the environment, so that a prompt may hold quotes and dollar signs.
run: export RUN_MODEL := $(value MODEL)
run: export RUN_PROMPT := $(value PROMPT)
run: .venv/has-runtime
	$(BIN)/realizar-jax run -- "$$RUN_MODEL" "$$RUN_PROMPT"

test: .venv/has-test
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-slow: .venv/has-test
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'slow and not llamacpp' $(ARGS)

test-llamacpp: .venv/has-test .venv/has-peers
	$(BIN)/python -m pytest -m llamacpp $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-test .venv/has-peers
	$(BIN)/python -m benchmarks $(ARGS)

.venv/has-runtime: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# One stamp for each extra of pyproject.toml.
.venv/has-%: .venv/has-runtime
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
