PYTHON ?= python3
BIN := .venv/bin
OUT ?= runs/gpu-check
SIZE := real

.PHONY: demo quick test long-test lint docs gpu-check hosts-test

demo: .venv/installed
	$(BIN)/recam demo

quick: lint
	HF_HUB_OFFLINE=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not (ray or s3 or slow or long)'

docs: .venv/installed
	$(BIN)/python docs/write_flags.py

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m 'not long'

long-test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m long

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It makes network namespaces, and so needs root.
hosts-test: .venv/installed
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge seaweedfs
	RECAM_WEED=$(CURDIR)/.venv/seaweedfs/bin/weed $(BIN)/pytest tests/end_to_end/test_hosts.py --durations 0

# It builds no environment, since a GPU machine has a PyTorch of its own.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check --size '$(SIZE)' --output '$(OUT)' $(PARTS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
