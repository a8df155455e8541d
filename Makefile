# Each target makes .venv and installs what it needs, at the versions in constraints.txt.
# Only test-lowest has other versions, in an environment of its own.

PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
# Many tests wait for Kafka, so more workers than cores pay.
TEST_WORKERS ?= 4
# The virtual environment of test-lowest.
LOWEST ?= $(CURDIR)/build/lowest

export PATH := $(CURDIR)/.venv/bin:$(PATH)
INSTALL = .venv/bin/python -m pip install --quiet --disable-pip-version-check --prefer-binary
# The pinned versions have no wheels past Python 3.14, so there pip chooses.
PINS = $(shell .venv/bin/python -c 'import sys; \
	sys.version_info >= (3, 15) or print("--constraint constraints.txt")')

.PHONY: demo test test-lowest kafka lint docs bench constraints

demo: .venv/.core
	.venv/bin/stream-ftrl demo

# make test ARGS="tests/join -x"
test: .venv/.dev
	.venv/bin/python -m stream_ftrl.tools.warmup
	.venv/bin/python -m tests.brokers .venv/bin/pytest -n $(TEST_WORKERS) $(ARGS)

# The same, at the lowest versions that pyproject.toml allows for the package and its users' extras.
# Use the oldest supported Python, since the lowest versions have no wheels for newer ones.
test-lowest: export PATH := $(LOWEST)/bin:$(PATH)
test-lowest: export NUMBA_CACHE_DIR := $(LOWEST)/kernels
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m stream_ftrl.tools.warmup
	$(LOWEST)/bin/python -m tests.brokers $(LOWEST)/bin/pytest -n $(TEST_WORKERS) $(ARGS)

kafka: .venv/.dev
	.venv/bin/python -m tests.brokers

lint: .venv/.dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/.dev
	.venv/bin/python -m docs.generate

# make bench ARGS="kafka --events 1000000" runs one part of the first table, and nothing else.
bench: .venv/.dev .venv/.bench
	.venv/bin/python -m benchmarks.throughput $(ARGS)
	$(if $(ARGS),,.venv/bin/python -m benchmarks.interface)

# Pins the newest versions. Use the oldest supported Python, so that they install on all.
constraints:
	$(PYTHON) -m venv --clear .venv
	$(INSTALL) --editable '.[dev,bench]'
	.venv/bin/python -m pip freeze --exclude-editable > constraints.txt

.venv/bin/pip:
	$(or $(PYTHON),$(error Python 3.11 or newer is needed. Name one with PYTHON=...)) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | .venv/bin/pip
	@echo "Installing stream-ftrl into .venv"
	@$(INSTALL) $(PINS) --editable .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt | .venv/bin/pip
	@echo "Installing stream-ftrl[$*] into .venv"
	@$(INSTALL) $(PINS) --editable '.[$*]'
	@touch $@

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check uv
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --no-deps \
		$(addprefix --extra=,plot scipy sklearn avro msk protobuf serve) pyproject.toml > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/lowest.txt \
		--editable '.[dev]'
	@touch $@
