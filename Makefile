# Each target makes .venv and installs what it needs, at the versions in constraints.txt.

PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
# Many tests wait for Kafka, so more workers than cores pay.
TEST_WORKERS ?= 4

export PATH := $(CURDIR)/.venv/bin:$(PATH)
INSTALL = .venv/bin/python -m pip install --quiet --disable-pip-version-check --prefer-binary
# The pinned versions have no wheels for Intel Macs or past Python 3.14, so there pip chooses.
PINS = $(shell .venv/bin/python -c 'import sys, platform; \
	intel_mac = (sys.platform, platform.machine()) == ("darwin", "x86_64"); \
	intel_mac or sys.version_info >= (3, 15) or print("--constraint constraints.txt")')

.PHONY: demo test kafka lint docs bench constraints

demo: .venv/.core
	.venv/bin/stream-ftrl demo

# make test ARGS="tests/join -x"
test: .venv/.dev
	.venv/bin/python -m stream_ftrl.tools.warmup
	.venv/bin/python -m tests.brokers .venv/bin/pytest -n $(TEST_WORKERS) $(ARGS)

kafka: .venv/.dev
	.venv/bin/python -m tests.brokers

lint: .venv/.dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/.dev
	.venv/bin/python -m docs.generate

bench: .venv/.dev .venv/.bench
	.venv/bin/python -m benchmarks.throughput $(ARGS)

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
