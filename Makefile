# `make test` and `make demo` set everything up first. They need Python 3.15 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One process more than two cores, since the tests of servers often wait. tests/conftest.py defines the groups.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

.PHONY: install test test-quick lint docs demo pin

install: $(VENV)/.installed

# pyspark has no wheel on PyPI, and compressing its 450 MB of jars into one would double the install time.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable ".[dev]" \
		--config-settings-package pyspark:--build-option=--compression=stored
	touch $@

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) tests/monoids tests/operators/test_core.py tests/operators/test_conformance.py tests/flows/training \
		tests/storage/hashing tests/storage/store tests/test_compatibility.py tests/test_public_api.py

docs: install
	$(BIN)/python docs/api_reference.py
	$(BIN)/python docs/operator_table.py
	$(BIN)/python docs/speed_chart.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

demo: install
	$(BIN)/python examples/flights.py

# After a change to the dependencies, and a passing `make test`.
pin:
	$(BIN)/python -m pip freeze --exclude-editable --exclude py-spy --exclude uv > constraints.txt
