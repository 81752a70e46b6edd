PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet

# Training magnifies rounding, so a seed gives the same model only with the same instructions.
ifneq ($(shell grep -slw avx2 /proc/cpuinfo),)
SAME_ROUNDING = OPENBLAS_CORETYPE=Haswell NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES= \
	NPY_ENABLE_CPU_FEATURES=X86_V3 MKL_CBWR=COMPATIBLE ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2
endif

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/ase-uq demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(SAME_ROUNDING) $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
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
