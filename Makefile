PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lab lint lock

install: $(INSTALLED)

# pip fetches torch, since it honours a configured source of the small CPU build. uv is quicker for the rest.
$(INSTALLED): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "promptlab needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps -c requirements.lock uv torch
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c requirements.lock -e '.[local,lab,dask,parquet,dev]'
	$(BIN)/python -m compileall -q promptlab
	touch $@

# Exit 2 is a verdict other than BETTER, which is no failure of the demo.
demo: install
	$(BIN)/promptlab compare data/support/experiment.yaml --html data/support/experiment-report.html || [ $$? -eq 2 ]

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
