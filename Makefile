PYTHON ?= python3
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: install test lint demo bench

install: .venv/.installed

.venv/.installed: requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

test: install
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py fastpath plumbing examples benchmarks

demo: install
	$(BIN)/python -m examples.demo $(FLAGS)

bench: install
	$(BIN)/python -m benchmarks.speed $(FLAGS)
