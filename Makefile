PYTHON ?= python3
VENV ?= .venv
# Without the google extra, which is 1.3 GB.
DEMO_VENV ?= .venv-demo
BENCH_VENV ?= .venv-bench
LOCK := requirements-dev.lock
# The tests mostly wait, so more workers than cores pays.
WORKERS ?= 3
# SLURM needs root. Where sudo asks for no password use it, and leave no file of root's in the checkout.
AS_ROOT ?= $(shell [ "$$(id -u)" != 0 ] && sudo -n true 2>/dev/null && \
	echo sudo env CI="$$CI" PYTHONPYCACHEPREFIX=/var/cache/airflow-hpc-tests PYTEST_ADDOPTS=-pno:cacheprovider)
# uv installs no bytecode, so with this set every Airflow process would compile Airflow anew.
unexport PYTHONDONTWRITEBYTECODE
# As pip does, trust the certificate of an institute's proxy where this machine does.
export UV_SYSTEM_CERTS ?= true

.PHONY: help demo ui test lint soak bench lock venv services

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-6s %s\n", $$1, $$2 }' Makefile

demo: $(DEMO_VENV)/installed ## Run an example DAG on this machine, and print its jobs, results and trace
	@$(DEMO_VENV)/bin/python scripts/demo.py run

ui: $(DEMO_VENV)/installed ## Serve the same example in Airflow's web UI, on 127.0.0.1
	@$(DEMO_VENV)/bin/python scripts/demo.py serve

test: venv services ## Run all tests, or some: make test ARGS=tests/unit
	$(AS_ROOT) $(VENV)/bin/pytest --numprocesses=$(WORKERS) $(ARGS)

lint: venv ## Run ruff, mypy and ShellCheck
	@command -v shellcheck >/dev/null || scripts/install-debian-packages.sh shellcheck
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	git ls-files -z --cached --others --exclude-standard '*.sh' .ci/run | \
		xargs -0 shellcheck --external-sources --source-path=SCRIPTDIR

soak: venv services ## Run many jobs while things break
	$(AS_ROOT) $(VENV)/bin/python -m tests.faults.soak $(ARGS)

bench: $(BENCH_VENV)/peers services ## Measure us beside the peers; ARGS names some measures
	$(AS_ROOT) $(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

lock: $(VENV)/bin/uv ## Lock what setup.cfg asks for; ARGS=--upgrade takes the newest versions
	$(VENV)/bin/uv pip compile setup.cfg --quiet --extra=dev --extra=google --universal --python-version=3.11 \
		--no-annotate --custom-compile-command='make lock' --output-file=$(LOCK) $(ARGS)

venv: $(VENV)/installed

services:
	@scripts/install-debian-packages.sh

$(BENCH_VENV)/peers: benchmarks/requirements.txt $(BENCH_VENV)/installed
	$(BENCH_VENV)/bin/uv pip install --quiet --python=$(BENCH_VENV)/bin/python --constraint=$(LOCK) -r $<
	@touch $@

$(VENV)/bin/uv $(DEMO_VENV)/bin/uv $(BENCH_VENV)/bin/uv: %/bin/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --disable-pip-version-check --constraint=$(LOCK) uv

$(VENV)/installed: EXTRAS := [dev,google]
$(BENCH_VENV)/installed: EXTRAS := [dev]
$(VENV)/installed $(DEMO_VENV)/installed $(BENCH_VENV)/installed: %/installed: setup.cfg $(LOCK) | %/bin/uv
	$*/bin/uv pip install --quiet --python=$*/bin/python --constraint=$(LOCK) --editable '.$(EXTRAS)'
	@touch $@
