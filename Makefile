# `make demo` and `make test` need only Python 3.11 or later: they build the environment first.

PYTHON ?= python3
VENV ?= .venv
# Versions to install, such as torch==2.13.0. By default pip takes the current releases.
PINS ?=

BIN := $(VENV)/bin

.PHONY: demo test lint format package

demo: $(VENV)/.installed
	$(BIN)/memlayers demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -q

package:
	PYTHON=$(PYTHON) .ci/package $(PINS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PINS) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet $(PINS) --editable ".[dev]"
	touch $@
