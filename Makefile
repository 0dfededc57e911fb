PYTHON ?= python3
BIN := .venv/bin
OPTIMUM := .venv-optimum
# The client tests need transformers.js only where Node is installed.
JS := $(if $(shell command -v npm),tests/clients/node_modules/.installed)

.PHONY: setup demo test lint gpu-check

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt tests/no-deps.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/pip install --quiet --no-deps -r tests/no-deps.txt
	touch $@

$(OPTIMUM)/.installed: tests/clients/optimum.txt
	$(PYTHON) -m venv $(OPTIMUM)
	$(OPTIMUM)/bin/pip install --quiet -r $<
	touch $@

# The install script only fetches CUDA libraries; the CPU runtime is inside the package.
tests/clients/node_modules/.installed: tests/clients/package.json
	cd tests/clients && npm install --ignore-scripts --no-package-lock --no-audit --no-fund
	touch $@

demo: setup
	$(BIN)/isologit convert hf-to-native openai-community/gpt2 checkpoints/gpt2-native --force
	$(BIN)/isologit verify checkpoints/gpt2-native
	$(BIN)/isologit export onnx checkpoints/gpt2-native checkpoints/gpt2-onnx --force
	$(BIN)/isologit generate checkpoints/gpt2-onnx "The best way to learn a language is" --max-new-tokens 30

test: setup $(OPTIMUM)/.installed $(JS)
	$(BIN)/pytest -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so that it also works offline: it uses .venv if there is one, and else $(PYTHON).
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m pytest -m gpu -rs tests/test_gpu.py
	$(GPU_PYTHON) -m benchmarks.gpu
