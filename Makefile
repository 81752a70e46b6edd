PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/ase-uq demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

# fairchem pins torch 2.4 but runs on 2.13, so the dev extra lists what it needs instead.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]" torch==2.13.0
	$(PIP) --no-deps fairchem-core==1.10.0
	touch $@
