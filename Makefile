PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BENCHMARKS := pyro_nuts nuts compiling gallery references cold_start stochastic guides predictive rank_calibration \
	nist kalman likelihood forecasting hidden_markov nonlinear_filters gp_evidence gp_fit gp_forecast gp_sparse network_speed digits uci tables \
	suggestion_time suggestion_coverage suggestion_knowledge active_learning regret planning tabular pomdps model_free_speed \
	model_free_learning model_based control control_time sweeps table_memory

# The oldest vector instructions that torch, MKL, OpenBLAS, NumPy and dubio's own code each run on, on x86-64.
NARROW := ATEN_CPU_CAPABILITY=default MKL_ENABLE_INSTRUCTIONS=SSE4_2 ONEDNN_MAX_CPU_ISA=SSE41 OPENBLAS_CORETYPE=Nehalem \
	NPY_DISABLE_CPU_FEATURES="X86_V3 X86_V4 AVX512_ICL AVX512_SPR" NUMBA_CPU_NAME=nehalem NUMBA_CPU_FEATURES=
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --quiet

.PHONY: demo test test-quick test-shifted test-narrow lint docs benchmarks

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

# Takes DATA=DIR, the folder of data sets that docs/benchmarks describes. Delete runs/benchmarks.json to measure again.
benchmarks: .venv/installed
	$(PIP) --editable ".[peers]"
	mkdir -p runs
	for name in $(BENCHMARKS); do \
		$(BIN)/python -m benchmarks.$$name --data $(DATA) --resume runs/benchmarks.json || exit; \
	done

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable ".[dev]"
	touch $@
