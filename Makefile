PYTHON ?= python3
VENV ?= .venv
RUN_VENV ?= .venv-run
BIN := $(VENV)/bin
LISTEN ?= 127.0.0.1:10940
# Most slow tests wait on other processes, so more workers than cores still pay.
WORKERS ?= 4

.PHONY: demo test lint lock

demo: $(RUN_VENV)/.installed
	$(RUN_VENV)/bin/gpu-regime serve --demo --listen $(LISTEN)

test: $(VENV)/.installed
	$(BIN)/pytest -n $(WORKERS) --dist loadgroup

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(VENV)/.installed
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet pyproject.toml --group dev --universal --python-version 3.11 \
		--custom-compile-command "make lock" --output-file requirements-dev.txt

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

$(RUN_VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(RUN_VENV)
	$(RUN_VENV)/bin/pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@
