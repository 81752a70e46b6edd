PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-exhaustive lint

demo: $(VENV)/.installed
	$(BIN)/ase-uq demo

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m "slow and not exhaustive"

test-exhaustive: $(VENV)/.installed-dev
	$(PYTEST) -m exhaustive

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python .ci/plain_code.py ase_uq benchmarks examples tests .ci
	$(BIN)/mypy

# The tested torch where it has a wheel, and otherwise the newest that has.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==$(TORCH) 2>/dev/null || echo "torch $(TORCH) has no wheel here; taking another"
	$(PIP) --editable .
	touch $@

# fairchem pins torch 2.4 but runs on later ones, so the dev extra lists what it needs instead.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps fairchem-core==1.10.0 2>/dev/null || echo "no fairchem here; GemNet-OC's tests will skip"
	touch $@
