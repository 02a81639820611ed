PYTHON ?= python3
VENV ?= .venv
RUN_VENV ?= .venv-run
BIN := $(VENV)/bin
LISTEN ?= 127.0.0.1:10940
FLEET_LISTEN ?= 127.0.0.1:10941
# Most slow tests wait on other processes, so more workers than cores still pay.
WORKERS ?= 4
VLLM_FOLDER ?= /opt/gpu-regime-vllm
BENCH ?= footprint listener analyze_speed report_speed fleet fleet_service real_servers slowdowns capacity endurance clock_faults compare_errors

.PHONY: demo demo-node demo-fleet test test-vllm lint generate bench image-check dist lock

demo: $(RUN_VENV)/.installed
	$(MAKE) --no-print-directory -j2 demo-node demo-fleet

demo-node:
	$(RUN_VENV)/bin/gpu-regime serve --demo --listen $(LISTEN)

demo-fleet:
	$(RUN_VENV)/bin/gpu-regime fleet --demo --listen $(FLEET_LISTEN)

test: $(VENV)/.installed
	$(BIN)/pytest -n $(WORKERS) --dist loadgroup

# The real vLLM: 6.5 GB, and half an hour on an otherwise quiet machine. K=chat picks scenarios.
test-vllm: $(VENV)/.installed $(VLLM_FOLDER)/model/config.json
	VLLM_FOLDER=$(VLLM_FOLDER) $(BIN)/pytest --capture=no tests/vllm/live.py -k "$(K)"

$(VLLM_FOLDER)/model/config.json:
	tests/vllm/server/install.sh $(VLLM_FOLDER)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases grafana/*.py deploy/rules/*.py
	$(BIN)/lint-imports

# Rewrites every generated file. Needs helm.
generate: $(VENV)/.installed
	$(BIN)/python -m grafana.generate
	deploy/render-manifests.sh
	UPDATE_GOLDEN=1 $(BIN)/pytest --quiet tests/server/metrics/test_metrics.py tests/test_docs.py \
		tests/files/test_recording.py

bench: $(VENV)/.installed
	set -e; for each in $(BENCH); do $(BIN)/python -m benchmarks.$$each; done

image-check:
	deploy/check-image.sh

# Needs helm.
dist:
	PYTHON=$(PYTHON) deploy/dist.sh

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
