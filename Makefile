PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all gpu cuda-checks platforms lint install

demo: install
	$(BIN)/python -m qbench qmatmul --shape 4096x11008

test: install
	$(BIN)/python -m pytest -n auto --dist worksteal

# Also the slow recipes with other tools, and every family where make test takes one of each kind.
test-all: install
	$(BIN)/python -m pytest -n auto --dist worksteal -m ""

# Installs nothing and needs no network. It takes PYTHON if that is given, and else .venv's if there is one.
gpu: EXISTING := $(firstword $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)) $(PYTHON))
gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	TRITON_INTERPRET=0 $(EXISTING) -m pytest -n auto --maxprocesses 8 tests/cuda
	$(EXISTING) -m qbench run benchmarks/gpu.py --seconds 0.2

# Needs no GPU. Each Triton gets a folder of its own, so the environment keeps the one that it has.
TRITONS ?= 3.6.0 3.9.0
cuda-checks: $(TRITONS:%=cuda-checks-%)

cuda-checks-%: export PYTHONPATH = $(abspath $(VENV))/triton-$*
cuda-checks-%: install
	test -d $$PYTHONPATH || $(BIN)/python -m pip install --quiet --no-deps --target $$PYTHONPATH triton==$*
	$(BIN)/python tests/cuda/assembly.py --variant all --format all --dtype all --arch all --rotate format,dtype
	$(BIN)/python tests/cuda/assembly.py --variant "matmul 4x16x3" --format all --dtype all --rotate dtype
	$(BIN)/python -m pytest -n auto tests/cuda

platforms: install
	PYTHON=$(BIN)/python tests/platforms.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	test $$(uname) != Linux || $(BIN)/python -c 'import triton' 2>/dev/null || \
		$(BIN)/python -m pip install --quiet triton==3.9.0
	touch $@
