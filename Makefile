# Every target sets up its own environment in .venv.
PYTHON ?= python3
BIN := .venv/bin
# Python compiles the few modules that get imported far sooner than pip would compile all.
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Or each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-gpu test-cuda-torch lint bench

demo: .venv/run.stamp
	$(BIN)/python train_ppo.py --overwrite

test: .venv/dev.stamp
	$(PYTEST) -m "not slow"

test-slow: .venv/dev.stamp
	$(PYTEST) -m slow

test-all: test test-slow

# GPU_PYTHON names an environment of your own, with its own torch, in place of .venv.
GPU_PYTHON ?= $(BIN)/python
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/dev.stamp)
	$(GPU_PYTHON) -m pytest -m gpu tests/kernels tests/generation tests/training/test_on_a_gpu.py
	$(GPU_PYTHON) -m rwkv_rlhf doctor --benchmark

# Needs no GPU. It installs several GB: the CUDA build of the newest torch that the package allows.
test-cuda-torch: .venv-cuda/dev.stamp
	.venv-cuda/bin/python -m benchmarks.cuda_guards
	$(subst $(BIN),.venv-cuda/bin,$(PYTEST)) -m "not slow"

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks.speed

# A current pip installs in half the time of the one that comes with Python 3.11.
$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip

.venv/run.stamp: pyproject.toml setup.py constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/dev.stamp: pyproject.toml setup.py constraints.txt | $(BIN)/pip
	$(PIP) --editable ".[dev]"
	touch $@ .venv/run.stamp

.venv-cuda/dev.stamp: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv-cuda
	grep -Ev '^(torch|torchvision|triton)==' constraints.txt > .venv-cuda/constraints.txt
	.venv-cuda/bin/pip install --quiet --no-compile --constraint .venv-cuda/constraints.txt --editable ".[dev]"
	touch $@
