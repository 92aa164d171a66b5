# orjson's Linux build for Python 3.15 needs glibc 2.39, so 3.14 is taken where there is one.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c requirements.lock -e

.PHONY: install demo test lab lint lock

install: .venv/installed

.venv/runs-the-demo: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "promptlab needs Python 3.14 or later. Name one: make PYTHON=PATH")'
	@echo "Installing into .venv, which takes a minute or a few."
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps -c requirements.lock uv
	$(INSTALL) '.[local]'
	$(BIN)/python -m compileall -q promptlab
	touch $@

.venv/installed: .venv/runs-the-demo
	$(INSTALL) '.[local,lab,dask,parquet,dev]'
	touch $@

# Exit 2 is a verdict other than BETTER, which is no failure of the demo.
demo: .venv/runs-the-demo
	@printf '\nThe edit: the answers are wordy, so the new prompt asks for one short sentence.\n\n'
	@$(BIN)/promptlab compare data/support/experiment.yaml --html data/support/experiment-report.html || [ $$? -eq 2 ]
	@printf '\nThe fix: go on quoting the policy, and drop only the sign-off.\n\n'
	@$(BIN)/promptlab compare data/support/fix.yaml --html data/support/fix-report.html || [ $$? -eq 2 ]
	@printf '\nTo run promptlab yourself: source .venv/bin/activate\n'

test: install
	$(BIN)/pytest -n 2 --dist worksteal

lab: install
	$(BIN)/jupyter lab notebooks/01_compare_prompts.ipynb --ServerApp.root_dir=.

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what is installed now. The build suffix goes, so that the pin suits any machine's torch.
lock:
	$(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable --exclude pip | sed 's/+cpu$$//' > requirements.lock
