PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared/data
ALPACA = --alpaca $(DATA)/alpaca_en_demo.json
SPIDER = --spider $(DATA)/spider_sql_en.jsonl

.PHONY: install test lint test-suite test-engines test-gpu gpu demo
.PHONY: benchmark benchmark-speed benchmark-grpo benchmark-generation benchmark-same-file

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

# One missed target does not stop the other benchmarks.
benchmark: install
	@$(MAKE) --no-print-directory --keep-going benchmark-speed benchmark-grpo benchmark-generation benchmark-same-file

benchmark-speed:
	$(BIN)/python benchmarks/speed.py $(ALPACA) $(SPIDER) --pairs $(DATA)/dpo_en_demo.json --labelled $(DATA)/kto_en_demo.json

benchmark-grpo:
	$(BIN)/python benchmarks/grpo.py $(SPIDER)

benchmark-generation:
	$(BIN)/python benchmarks/generation.py $(ALPACA) $(SPIDER)

benchmark-same-file:
	$(BIN)/python benchmarks/same_file.py --data $(DATA)

demo: install
	$(BIN)/python examples/text_to_sql/demo.py $(MODEL)
