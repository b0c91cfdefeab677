# `make` sets everything up, generates, and runs one operator of each family on the virtual Ascend core.
PYTHON ?= python3
BIN := .venv/bin
LINKS := .mypy_links/cubeloom

.PHONY: all setup gen lint test check benchmark-page clean

all: gen
	@$(BIN)/cubeloom check --quick --if-supported

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "cubeloom needs Python 3.10 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

setup: .venv/installed
	@$(BIN)/cubeloom toolchain install --if-supported

gen: setup
	@$(BIN)/cubeloom gen

# mypy does not follow setuptools' package-dir, so it gets the installed layout as links.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p $(LINKS) && ln -sf ../../package/__init__.py ../../package/language.py $(LINKS)/
	@for folder in adapters codegen layers simulator specs templates; do ln -sfn ../../$$folder $(LINKS)/$$folder; done
	cd $(dir $(LINKS)) && ../$(BIN)/mypy --config-file ../pyproject.toml cubeloom

test: setup lint
	$(BIN)/cubeloom gen --check
	$(BIN)/pytest -n auto --dist worksteal

# The long matrix: every case on every back end and in both vector-core modes, every variant, and a sweep of shapes.
check: test
	$(BIN)/pytest -n auto --dist worksteal -m matrix

benchmark-page: .venv/installed
	$(BIN)/python benchmarks/page.py

clean:
	rm -rf .venv .mypy_links .pytest_cache .ruff_cache *.egg-info
