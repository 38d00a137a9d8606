# Every target sets up .venv first. They need only the Python of .python-version, make and git.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
PORT ?= 3000
BIN := .venv/bin
INSTALLED := .venv/.installed
QUICK := -m 'not (browser or slurm or slow)'

# Workers and Dagster start many processes, and without bytecode each would compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup demo ui test test-all lint check-install
.PHONY: bench bench-rows survey constraints

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

setup: $(INSTALLED) ## Install the package and its development tools in .venv

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

$(INSTALLED): pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable '.[dev]'
	touch $@

runs/dagster/dagster.yaml: dagster.yaml
	mkdir -p $(@D)
	cp $< $@

demo ui: export DAGSTER_HOME := $(CURDIR)/runs/dagster
demo ui: export DAGSTER_DISABLE_TELEMETRY := 1

demo: setup runs/dagster/dagster.yaml ## Run the weather example as a Dagster job
	$(BIN)/python -m operators.demo

ui: setup runs/dagster/dagster.yaml ## Serve the Dagster UI on 127.0.0.1:PORT
	$(BIN)/dagster dev --host 127.0.0.1 --port $(PORT) --workspace workspace.yaml

test: setup ## Run the quick tests, which need no system package and no server
	@echo "Leaving out the tests marked browser, slurm or slow. 'make test-all' runs them."
	$(BIN)/pytest -n auto $(QUICK) $(ARGS)

test-all: setup ## Install the system packages that the other tests need, and run those
	set -e; for script in scripts/setup-*.sh; do bash "$$script"; done
	$(BIN)/pytest -m 'browser or slurm or slow' $(ARGS)

lint: setup ## Check formatting, lint, types and import layers
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: setup ## Run a pipeline from the wheel and from a git URL, in clean environments
	$(BIN)/python scripts/check_install.py

bench: setup ## Time this package beside its peer; ARGS=--help lists the options
	$(BIN)/python -m benchmarks $(ARGS)

bench-rows: setup ## Time the row operators beside datatrove
	$(BIN)/python -m benchmarks.rows $(ARGS)

survey: setup ## Time every feature through every interface, beside plain Python
	$(BIN)/python -m benchmarks.survey $(ARGS)

constraints: setup ## Pin new dependencies in constraints.txt; ARGS=--upgrade moves every pin
	echo uv | $(BIN)/uv pip compile --quiet pyproject.toml - --extra dev --python-version $(VERSION) \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)
