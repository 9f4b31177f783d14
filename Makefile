PYTHON ?= python3
BIN := .venv/bin
OUT ?= runs/gpu-check
SIZE := real

.PHONY: demo test lint gpu-check

demo: .venv/installed
	$(BIN)/recam demo

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It builds no environment, since a GPU machine has a PyTorch of its own.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check --size '$(SIZE)' --output '$(OUT)' $(PARTS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
