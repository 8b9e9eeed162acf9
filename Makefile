PYTHON ?= python3
BIN := .venv/bin
# Most tests wait on processes, so a few run at once even on two cores. More starve the clusters.
WORKERS ?= 3
COMPUTING := simulation or computing
REAL_PARTS := torch or cloud or bridge or queue or browser or slow or slurm or kubernetes or postgres or vm
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo fmt check test test-all test-vm schemas pin programs one-at-a-time on-the-spare-core

help: ## List these targets
	@grep -E '^[a-z-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 12

demo: .venv/.base ## Watch real training burst, lose a spot node and resume
	@$(BIN)/burstlane demo

fmt: .venv/.dev ## Format the code and fix what ruff can
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

check: .venv/.dev ## Lint, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/.dev ## The quick tests: no GPU, cloud account or outside service
	$(BIN)/pytest -q -n $(WORKERS) -m "not ($(REAL_PARTS) or $(COMPUTING))"

test-all: ## The other tests, on real parts that it installs
	@$(MAKE) --no-print-directory -j2 .venv/.test-all programs
	BURSTLANE_TEST_ALL=1 $(BIN)/pytest -q -n $(WORKERS) -m "($(REAL_PARTS)) and not (vm or $(COMPUTING))"
	@$(MAKE) --no-print-directory -j2 --output-sync one-at-a-time on-the-spare-core

one-at-a-time:
	BURSTLANE_TEST_ALL=1 scripts/with-slurm-release.sh trixie $(BIN)/pytest -q \
		tests/engines/slurm/test_adopting.py -k "own_code or node_is_lost"
	BURSTLANE_TEST_ALL=1 $(BIN)/pytest -q -m "vm and not vm_long"

# An emulated machine leaves the second core idle. These tests fill it, and give way to the others.
on-the-spare-core:
	BURSTLANE_TEST_ALL=1 nice -n 19 $(BIN)/pytest -q -m "($(COMPUTING)) and not vm"

# One at a time, here and above: an emulated machine takes a whole core.
test-vm: .venv/.test-all programs ## Every test on real virtual machines; test-all runs only the main ones
	scripts/install-vm-lab.sh --all
	BURSTLANE_TEST_ALL=1 $(BIN)/pytest -q -m vm

programs:
	for script in scripts/install-*.sh; do $$script || exit; done

schemas: .venv/.base ## Rewrite the JSON Schemas and the reference pages
	$(BIN)/python scripts/write_reference.py

pin: .venv/.test-all ## Add what is new to the public surface that the tests hold
	$(BIN)/python -m tests.compatibility.pinning

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "burstlane needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	@$(BIN)/python -m compileall -q src
	@touch $@

# Python compiles a module when it is first used, which most of the clouds' SDKs never are.
.venv/.%: pyproject.toml | .venv/.base
	$(INSTALL) --no-compile -e '.[$*]'
	@$(BIN)/python -m compileall -q src
	@touch $@
