# Every target sets up its own environment in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-all test-gpu lint bench

demo: .venv/run.stamp
	$(BIN)/python train_ppo.py --overwrite

test: .venv/dev.stamp
	$(BIN)/pytest -m "not slow"

test-all: test
	$(BIN)/pytest -m slow

test-gpu: .venv/dev.stamp
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.kernel

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks.speed

# torch goes first, so that no other package chooses its version.
.venv/run.stamp: pyproject.toml setup.py constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) $(shell grep '^torch==' constraints.txt)
	$(PIP) --editable .
	touch $@

.venv/dev.stamp: .venv/run.stamp
	$(PIP) --editable ".[dev]"
	touch $@
