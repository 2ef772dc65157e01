PYTHON ?= python3
BIN := .venv/bin
PACKAGES := search_spaces supernet evaluate nas experiments

.PHONY: setup demo test lint

setup: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python -m parsearch.experiments.demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# mypy finds a package by its folder's name, so it reads the checkout through a link.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	dir=$$(mktemp -d) && trap 'rm -r "$$dir"' EXIT && ln -s "$(CURDIR)" "$$dir/parsearch" && \
	cd "$$dir" && "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" \
		--cache-dir "$(CURDIR)/.mypy_cache" $(PACKAGES:%=-p parsearch.%)
