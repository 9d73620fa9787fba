# Each target sets up what it needs in .venv.
PYTHON ?= python3
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = Why is the sky blue?
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

# What GPU images ship. pyenv's shim runs only the versions that are selected, so it is asked for the real one.
GPU_IMAGE_PYTHON ?= $(shell PYENV_VERSION=3.12 pyenv which python3.12 2>/dev/null || echo python3.12)
GPU_IMAGE_JAX = 0.11.2

# uv compiles no bytecode, so the first import has to keep its own.
unexport PYTHONDONTWRITEBYTECODE
export UV_HTTP_TIMEOUT ?= 180

.PHONY: run test test-slow test-mesh test-llamacpp test-gpu-image lint bench

# Passed through the environment, so that a prompt may hold quotes and dollar signs.
run: export RUN_MODEL := $(value MODEL)
run: export RUN_PROMPT := $(value PROMPT)
run: .venv/has-runtime
	$(BIN)/realizar-jax run -- "$$RUN_MODEL" "$$RUN_PROMPT"

test: .venv/has-test .venv/has-no-card
	$(PYTEST) $(ARGS)

test-slow: .venv/has-test .venv/has-no-card
	$(PYTEST) -m 'slow and not llamacpp' $(ARGS)

test-mesh: export JAX_NUM_CPU_DEVICES = 8
test-mesh: .venv/has-test .venv/has-no-card
	$(PYTEST) -m mesh tests/placement $(ARGS)

test-llamacpp: export REALIZAR_PEERS_QUICK_BUILD ?= 1
test-llamacpp: .venv/has-test .venv/has-no-card .venv/has-peers
	$(BIN)/python -m pytest -m llamacpp $(ARGS)

test-gpu-image: .venv-gpu-image/has-libraries
	.venv-gpu-image/bin/python -W 'error:realizar-jax is using its slow reference path' \
		-m benchmarks.gpu_check --toy --device cpu --parts parity bandwidth kernels generation

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-test .venv/has-no-card .venv/has-peers
	$(BIN)/python -m benchmarks $(ARGS)

.venv/has-python: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or later is needed: set PYTHON")'
	$(BIN)/python -c 'import pip, sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	touch $@

.venv/has-runtime: .venv/has-python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/has-uv: .venv/has-python
	$(BIN)/python -m pip install --quiet uv
	touch $@

# Not only for pytest: once the test extra is installed, every process in .venv needs it.
.venv/has-no-card: tests/no_card.py .venv/has-python
	cp $< "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/sitecustomize.py"
	touch $@

# One stamp for each extra of pyproject.toml.
.venv/has-lint .venv/has-peers .venv/has-test: .venv/has-%: .venv/has-uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]'
	touch $@

# The project's libraries without the project, which needs a later Python.
.venv-gpu-image/has-libraries: .venv/has-uv Makefile
	$(BIN)/uv venv --quiet --clear --no-project --no-python-downloads --python '$(GPU_IMAGE_PYTHON)' $(@D)
	$(BIN)/python -c 'import re, tomllib; \
	libraries = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]; \
	print(*(re.sub(">=[0-9.]+,?", "", library) for library in libraries), sep="\n")' > $(@D)/libraries.txt
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirements $(@D)/libraries.txt jax==$(GPU_IMAGE_JAX)
	touch $@
