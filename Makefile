PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint benchmarks

demo: .venv/installed
	$(BIN)/dubio run quickstart --out runs/quickstart --jobs 2 > /dev/null

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --quiet

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Takes DATA=DIR, the folder that holds posteriordb/. Delete runs/benchmarks.json to measure again.
benchmarks: .venv/installed
	$(PIP) --editable ".[peers]"
	mkdir -p runs
	for name in pyro_nuts gp_evidence nuts cold_start stochastic; do \
		$(BIN)/python -m benchmarks.$$name --data $(DATA) --resume runs/benchmarks.json || exit; \
	done

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable ".[dev]"
	touch $@
