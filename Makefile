PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PEERS := .venv-peers/bin/python

# The oldest vector instructions that torch, MKL, OpenBLAS, NumPy and dubio's own code each run on, on x86-64.
NARROW := ATEN_CPU_CAPABILITY=default MKL_ENABLE_INSTRUCTIONS=SSE4_2 ONEDNN_MAX_CPU_ISA=SSE41 OPENBLAS_CORETYPE=Nehalem \
	NPY_DISABLE_CPU_FEATURES="X86_V3 X86_V4 AVX512_ICL AVX512_SPR" NUMBA_CPU_NAME=nehalem NUMBA_CPU_FEATURES=
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --quiet

.PHONY: demo test test-quick test-shifted test-narrow lint docs benchmarks benchmarks-quick

demo: .venv/installed
	$(BIN)/dubio run quickstart --out runs/quickstart --jobs 2 > /dev/null

test: .venv/installed
	$(PYTEST)

test-quick: .venv/installed
	$(PYTEST) $(addprefix tests/,core native models saved released test_docstrings.py test_package.py agents/mdp \
		agents/test_optimizer.py agents/test_loop.py $(addprefix inference/test_,programs.py linear.py ensemble.py auto.py))

# Takes SHIFT=N, which moves every seed. A test that fails so passed by luck.
test-shifted: .venv/installed
	SEED_SHIFT=$(or $(SHIFT),1) PYTHONPATH=$(CURDIR)/tests/seed_shift $(PYTEST)

test-narrow: .venv/installed
	$(NARROW) $(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build --strict

# Takes DATA=DIR, the folder of data sets that docs/benchmarks describes. Delete runs/benchmarks to measure again.
benchmarks: .venv-peers/installed
	$(PEERS) -m benchmarks $(if $(DATA),--data "$(DATA)")

# Without DATA it leaves out what needs data.
benchmarks-quick: .venv-peers/installed
	$(PEERS) -m benchmarks --quick --again $(if $(DATA),--data "$(DATA)")

# The peers have an environment of their own, since some of them change what the tests import.
.venv-peers/installed: pyproject.toml constraints.txt
	test -x $(PEERS) || $(PYTHON) -m venv .venv-peers
	$(PEERS) -m pip install --quiet --constraint constraints.txt torch
	$(PEERS) -m pip install --quiet --constraint constraints.txt --editable ".[peers]"
	touch $@

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable ".[dev]"
	touch $@
