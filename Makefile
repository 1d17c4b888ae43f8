# Each target first installs what it needs into $(VENV).
#
#   make tune                          the main job; ARGS="--db results.db" goes to `tiletune tune`
#   make test                          the tests; ARGS="tests/kernels -x" goes to pytest
#   make lint                          ruff, mypy and import-linter
#   make tune PINS=torch==2.11.0       with a release of your choice, in a new $(VENV)

PYTHON ?= python3
VENV ?= .venv
PINS ?=
ARGS ?=

BIN := $(VENV)/bin
# Most of torch's modules are never imported, so each is compiled at its first import instead of by pip.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile $(PINS)
CHOOSE_SUITE := import torch, triton; \
	print("moe" if torch.cuda.is_available() and not triton.knobs.runtime.interpret else "quick")

.PHONY: tune test lint install install-dev
.DELETE_ON_ERROR:

tune: install
	$(BIN)/tiletune tune --suite "$$($(BIN)/python -c '$(CHOOSE_SUITE)')" $(ARGS)

test: install-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: install-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tiletune needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV). With torch, the first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV). With torch, the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.installed
