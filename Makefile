PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLOORS := $(VENV)-floors
NEWEST := $(VENV)-newest
KILLS ?= 10
PYTEST := -m pytest -n 2 --dist loadfile

.PHONY: demo test test-slow test-floors test-newest lint docs bench calibration kill-test wheel-test

demo: $(VENV)/base.stamp
	$(BIN)/scalable-fa demo
	@echo "(The command is $(abspath $(BIN))/scalable-fa.)"

test: $(VENV)/dev.stamp
	$(BIN)/python $(PYTEST) -m "not slow"

# The tests that start clusters, send signals, measure a whole process's memory, or take several seconds.
test-slow: $(VENV)/dev.stamp
	$(BIN)/python $(PYTEST) -m slow

# All tests, with the oldest versions that pyproject.toml allows.
test-floors: $(FLOORS)/installed.stamp
	$(FLOORS)/bin/python $(PYTEST)

# All tests, on the newest Python that can be had, with the newest version of every package.
test-newest: $(NEWEST)/installed.stamp
	$(NEWEST)/bin/python $(PYTEST)

# KILLS is the number for each of eight commands.
kill-test: $(VENV)/dev.stamp
	KILL_TRIALS=$(KILLS) $(BIN)/python -m pytest -n 2 -rP --show-capture=stdout tests/unattended/test_signals.py -k sigkill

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

# The site, with its gallery run afresh. Any warning fails the build.
docs: $(VENV)/docs.stamp
	rm -rf docs/_build docs/api docs/examples
	$(BIN)/python -m sphinx --fail-on-warning --quiet docs docs/_build
	@echo "Open $(abspath docs/_build/index.html)"

bench: $(VENV)/bench.stamp
	$(BIN)/python -m benchmarks --write-docs

calibration: $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.calibration --write-docs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'uv>=0.8'

# Unlike pip, uv compiles nothing unasked. Where Python may not cache bytecode, each process would then start slowly.
$(FLOORS)/installed.stamp: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(FLOORS)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(FLOORS)/bin/python --resolution lowest-direct \
		--all-extras --requirements pyproject.toml --editable .
	touch $@

$(NEWEST)/installed.stamp: pyproject.toml .ci/newest-python | $(BIN)/uv
	python=$$(.ci/newest-python $(BIN)/uv "$(abspath $(VENV))/pythons") && \
	$(BIN)/uv venv --quiet --clear --python "$$python" $(NEWEST)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(NEWEST)/bin/python --only-binary :all: \
		--no-binary scalable-fa --editable '.[dev]'
	touch $@
