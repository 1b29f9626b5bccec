PYTHON ?= python3
BIN := .venv/bin
PYTEST_FLAGS := --numprocesses 2 --dist loadfile --no-loadscope-reorder
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS)
SOURCES := roboshard pipeline loaders train jobs tests testkit benchmarks examples

.PHONY: install demo test test-fast test-oldest test-peers lint bench peers azurite gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps openpi-client==0.1.2  # it asks for NumPy 1, and works with 2
	touch $@ .venv/demo-installed

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[demo]'
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "roboshard needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

demo: .venv/demo-installed
	$(BIN)/roboshard demo

lint: install
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m 'not peers'

test-fast: install
	$(PYTEST) -m 'not slow and not peers'

# The loader on Python 3.10 and the lowest versions that pyproject.toml allows.
test-oldest: install .venv-oldest/installed
	BUILD_PYTHON="$(abspath $(BIN)/python)" OMP_NUM_THREADS=1 .venv-oldest/bin/pytest $(PYTEST_FLAGS) \
		-m 'not extras and not peers' tests/loaders tests/store/test_remote.py \
		--ignore tests/loaders/integrations/test_build_dataloader.py

.venv-oldest/installed: pyproject.toml tests/install_oldest
	tests/install_oldest .venv-oldest
	touch $@

# LeRobot's own trainer, on stores.
test-peers: install peers
	$(PYTEST) -m peers

# LeRobot and Lance, which need other versions of Python, torch and PyAV than roboshard does.
peers: .venv-peers/installed

.venv-peers/installed: testkit/install_peers
	testkit/install_peers .venv-peers
	touch $@

# Microsoft's stand-in for Azure's storage, which the tests of az:// run against.
azurite: .azurite/installed

.azurite/installed:
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix .azurite azurite@3.35.0
	touch $@

# It installs nothing, so that it runs with no network, in .venv or else in the environment that is active.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(if $(STORE),"$$STORE") $(if $(ONLY),--only $(ONLY))

bench: install peers
	$(BIN)/python -m benchmarks $(ONLY)
