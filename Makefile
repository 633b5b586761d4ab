PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test quick lint stubs

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/s1 demo

test: $(INSTALLED)
	$(BIN)/pytest

quick: $(INSTALLED)
	$(BIN)/pytest -m "not slow and not gpu"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

stubs: $(INSTALLED)
	$(BIN)/python protos/generate.py

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev,ray]"
	touch $@
