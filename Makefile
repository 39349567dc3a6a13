PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test gpu lint install

demo: install
	$(BIN)/python -m qbench qmatmul --shape 4096x11008

test: install
	$(BIN)/python -m pytest -n auto --dist worksteal

gpu: install
	TRITON_INTERPRET=0 $(BIN)/python -m pytest -n auto --maxprocesses 8 tests/cuda
	$(BIN)/python bench/gpu.py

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
