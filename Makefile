PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared/data

.PHONY: install test lint test-suite test-engines test-gpu gpu benchmark demo

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "glmtune needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -r requirements.txt
	@# pip would compile on one core. Some packages hold files that do not compile, which it passes over too.
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	$(BIN)/python -m pip install --quiet --no-build-isolation -c requirements.txt -e '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

# The static checks run beside the tests, and either failing fails the target.
test: install
	@$(MAKE) --no-print-directory --jobs 2 lint test-suite

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test-suite: install
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-engines: install
	$(BIN)/pytest tests/engines/test_engines.py --whole-table

test-gpu: install
	$(BIN)/pytest -m gpu

gpu: install
	$(BIN)/python benchmarks/gpu.py

benchmark: install
	$(BIN)/python benchmarks/speed.py --alpaca $(DATA)/alpaca_en_demo.json --spider $(DATA)/spider_sql_en.jsonl
	$(BIN)/python benchmarks/generation.py --alpaca $(DATA)/alpaca_en_demo.json --spider $(DATA)/spider_sql_en.jsonl
	$(BIN)/python benchmarks/same_file.py --data $(DATA)

demo: install
	$(BIN)/python examples/text_to_sql/demo.py $(MODEL)
