PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench kill-test wheel-test

demo: $(VENV)/base.stamp
	$(BIN)/scalable-fa demo
	@echo "(The command is $(abspath $(BIN))/scalable-fa.)"

test: $(VENV)/dev.stamp
	$(BIN)/python -m pytest -n 2 --dist loadfile

kill-test: $(VENV)/dev.stamp
	KILL_TRIALS=30 $(BIN)/python -m pytest -s tests/unattended/test_signals.py -k sigkill

# A wheel goes into a clean environment outside the checkout, with no extras, and must run the demo.
wheel-test: | $(BIN)/python
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir "$$away" .; \
	$(PYTHON) -m venv "$$away/env"; cd "$$away"; \
	env/bin/python -m pip install --quiet ./*.whl; \
	TMPDIR="$$away" env/bin/scalable-fa demo

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/bench.stamp
	$(BIN)/python -m benchmarks --write-docs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
