PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WITH_EXTRA := .venv/.lmms-eval
WITH_OPENVINO := .venv/.openvino
WITHOUT_TORCH := .venv/.study

.PHONY: run test test-quick test-gpu lint bench study install

run: install
	$(BIN)/snakemake all

# The tests start hundreds of processes, which are slow without cached bytecode.
test: export PYTHONDONTWRITEBYTECODE =
test: lint $(WITH_EXTRA)
	OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-quick: install
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m "not slow"

test-gpu: install
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(BIN)/pytest tests/engine tests/methods tests/models tests/export tests/test_compare.py
	$(BIN)/python -m benchmarks --device cuda --model llava-7b

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(WITH_OPENVINO)
	$(BIN)/python -m benchmarks $(OPTIONS)

study: $(WITHOUT_TORCH)
	PYTHONPATH=pipeline $(BIN)/python docs/write_study.py

install: $(INSTALLED)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "visual-depth needs Python 3.11 or newer")'
	$(PYTHON) -m venv .venv

$(WITHOUT_TORCH): envs/study.txt envs/requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --requirement envs/study.txt --constraint envs/requirements.txt
	touch $@

$(INSTALLED): envs/requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement envs/requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

$(WITH_EXTRA): envs/lmms-eval.txt $(INSTALLED)
	$(BIN)/pip install --quiet --requirement envs/lmms-eval.txt --constraint envs/requirements.txt
	touch $@

# Its only dependency that we lack sends telemetry, and it runs without.
$(WITH_OPENVINO): envs/bench.txt $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --requirement envs/bench.txt
	touch $@
