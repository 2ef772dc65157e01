PYTHON ?= python3
DEVICE ?= cuda
RESULTS ?= runs/gpu-check.json
LOWEST ?= .venv-lowest
TORCH_INDEX ?=
BIN := .venv/bin
PACKAGES := search_spaces supernet evaluate nas experiments

export PATH := $(PATH):$(CURDIR)/.llama.cpp/bin

.PHONY: setup llama.cpp demo test test-slow test-lowest gpu-check lint

setup: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

llama.cpp: .llama.cpp/bin/llama-bench

.llama.cpp/bin/llama-bench:
	@if command -v micromamba > /dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'; \
	else \
		echo "Without micromamba, llama.cpp is not installed. The tests that need it skip, unless it is on PATH."; \
	fi

demo: setup
	$(BIN)/python -m parsearch.experiments.demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: setup
	$(BIN)/pytest --numprocesses 2 -m slow

# The tests at each lower bound of setup.cfg. TORCH_INDEX may name an index of CPU builds.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -m 'not slow'

$(LOWEST)/.installed: setup.cfg .ci/lowest.py
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) .ci/lowest.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/pins.txt $(TORCH_INDEX:%=--index-url %) torch
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/pins.txt --editable '.[dev]'
	touch $@

# With PYTHON=..., nothing is built or fetched: that Python must have parsearch and its tests' needs.
ifeq ($(origin PYTHON),file)
gpu-check: setup
gpu-check: CHECK_PYTHON := $(BIN)/python
else
gpu-check: CHECK_PYTHON := $(PYTHON)
endif
gpu-check:
	$(CHECK_PYTHON) -m parsearch.experiments.gpu_check --device $(DEVICE) --out "$(RESULTS)" $(STEPS)

# mypy and import-linter find a package by its folder's name, so they read the checkout by a link.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	dir=$$(mktemp -d) && trap 'rm -r "$$dir"' EXIT && ln -s "$(CURDIR)" "$$dir/parsearch" && \
	cd "$$dir" && "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" \
		--cache-dir "$(CURDIR)/.mypy_cache" $(PACKAGES:%=-p parsearch.%) && \
	PYTHONPATH=. "$(CURDIR)/$(BIN)/lint-imports" --config "$(CURDIR)/pyproject.toml" --no-cache
