PYTHON ?= python3
# Each worker has a sandbox of its own. Tests that share an Airflow form a group, which one worker takes whole.
PYTEST_ARGS ?= --numprocesses 4 --dist loadgroup --no-loadscope-reorder

OLDEST_KUBERNETES := 1.29.4
OLDEST_AIRFLOW := 3.2.2
NEWEST_AIRFLOW ?= 3.4.0b2
CONSTRAINTS ?= https://raw.githubusercontent.com/apache/airflow/constraints-$(OLDEST_AIRFLOW)/constraints-3.12.txt
BIN := .venv/bin
INSTALLED := .venv/.installed
PREPARE := $(PYTHON) -m scripts.prepare
DEMO := $(BIN)/python -m tao_airflow_sandbox.demo
SHARED_VARIABLES := $(BIN)/shellcheck --norc --shell sh --include SC2034,SC2154 -
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

.PHONY: help setup system demo demo-quick up down test test-extended test-unit test-oldest test-newest test-torch test-networks chaos bench lint lock lock-oldest lock-tao networks can-run-sandbox
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile

setup: system ## Install the pinned Python packages, NVIDIA's TAO and, as root, the system packages that the tests need
	@$(PREPARE) browser
	@$(BIN)/python -m tao_airflow_sandbox.real_tao

system: $(INSTALLED)
	@$(PREPARE) system
	@# Where Python may not write bytecode, every task would otherwise compile the package anew.
	@$(BIN)/python -m compileall -q tao_airflow tao_airflow_sandbox

demo: can-run-sandbox system ## Train, evaluate and export a model with NVIDIA's TAO, under Airflow on a sandbox cluster
	@$(DEMO) run

demo-quick: can-run-sandbox system ## Run one training with the stand-in for TAO, which needs no download of TAO
	@$(DEMO) run --stand-in

up: can-run-sandbox system ## Leave the sandbox, Airflow, MLflow and MinIO running, on loopback
	@$(DEMO) up

down: can-run-sandbox $(INSTALLED) ## Stop what `make up` started
	@$(DEMO) down

test: setup ## Run the tests
	$(BIN)/pytest -m 'not extended' $(PYTEST_ARGS)

test-extended: setup ## Run the further variations on real parts that `make test` leaves out
	$(BIN)/pytest -m extended $(PYTEST_ARGS)

test-unit: $(INSTALLED) ## Run the tests that need no root, cluster or network
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/unit

test-oldest: setup ## Run all tests on the oldest Airflow, under its own constraints, and the oldest Kubernetes
	$(BIN)/python -m venv --clear .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --compile-bytecode --requirements scripts/oldest.lock --editable .
	TAO_SANDBOX_KUBERNETES=$(OLDEST_KUBERNETES) .venv-oldest/bin/pytest $(PYTEST_ARGS)

test-newest: setup ## Run all tests on the newest Airflow, which may be a pre-release
	$(BIN)/python -m venv --clear .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest --compile-bytecode --all-extras --group dev \
		--requirements pyproject.toml --editable . apache-airflow==$(NEWEST_AIRFLOW)
	.venv-newest/bin/pytest $(PYTEST_ARGS)

test-torch: can-run-sandbox system ## Run real torchrun DDP on two sandbox nodes
	$(BIN)/pytest tests/torch

test-networks: can-run-sandbox setup ## Train, evaluate and export seven networks with real TAO (not part of `make test`)
	$(BIN)/pytest tests/networks

chaos: can-run-sandbox system ## Run 100 jobs under random kills, evictions and API faults
	TAO_CHAOS_JOBS=$${TAO_CHAOS_JOBS:-100} $(BIN)/pytest --capture=no tests/chaos

bench: can-run-sandbox setup ## Measure us, the stock operator and kubectl side by side; BENCH_ARGS picks cases
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

lint: $(INSTALLED) ## Check style, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck templates/pod/*.sh tao_airflow_sandbox/*.sh tao_airflow_sandbox/real_tao/*.sh .ci/run
	cat templates/pod/run.sh templates/pod/records.sh templates/pod/checkpoints.sh templates/pod/owner.sh templates/pod/part-*.sh | $(SHARED_VARIABLES)
	cat templates/pod/upload.sh templates/pod/upload-*.sh templates/pod/checkpoints.sh templates/pod/owner.sh | $(SHARED_VARIABLES)
	cat templates/pod/fetch.sh templates/pod/fingerprint.sh templates/pod/copies.sh templates/pod/edits.sh templates/pod/sources.sh templates/pod/hubs.sh templates/pod/owner.sh | $(SHARED_VARIABLES)
	cat templates/pod/list-data.sh templates/pod/fingerprint.sh | $(SHARED_VARIABLES)

lock: $(INSTALLED) ## Bring the lock files in line with pyproject.toml
	$(COMPILE) --all-extras --group dev pyproject.toml -o requirements.lock
	printf 'hatchling\neditables\n' | $(COMPILE) - -o scripts/build.lock

lock-oldest: $(INSTALLED) ## Resolve the packages of `make test-oldest` anew
	echo apache-airflow==$(OLDEST_AIRFLOW) | $(COMPILE) --all-extras --group dev --constraints $(CONSTRAINTS) \
		pyproject.toml - -o scripts/oldest.lock

lock-tao: $(INSTALLED) ## Resolve the packages of TAO's environment anew
	$(BIN)/python -m scripts.lock_tao

networks: $(INSTALLED) ## Generate the facts of TAO's networks from NVIDIA's wheels
	$(BIN)/python -m scripts.networks

can-run-sandbox:
	@$(PREPARE) check-sandbox

$(INSTALLED): requirements.lock scripts/build.lock pyproject.toml
	@$(PREPARE) venv
	@touch $@
