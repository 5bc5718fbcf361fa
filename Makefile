PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared/data

.PHONY: install test test-engines test-gpu gpu benchmark demo

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "glmtune needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation -c requirements.txt -e '.[dev]'
	touch $@

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

test-engines: install
	$(BIN)/pytest tests/engines/test_engines.py --whole-table

test-gpu: install
	$(BIN)/pytest -m gpu

gpu: test-gpu
	$(BIN)/python benchmarks/speed.py --gpu
	$(BIN)/python benchmarks/gpu_memory.py

benchmark: install
	$(BIN)/python benchmarks/speed.py --alpaca $(DATA)/alpaca_en_demo.json --spider $(DATA)/spider_sql_en.jsonl
	$(BIN)/python benchmarks/generation.py --alpaca $(DATA)/alpaca_en_demo.json --spider $(DATA)/spider_sql_en.jsonl

demo: install
	$(BIN)/python examples/text_to_sql/demo.py $(MODEL)
