# Each target does its own set-up, in .venv. It needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := $(BIN)/python contrib/benchmarks
OLD_JAX := $(VENV)/jax-0.4.31

.PHONY: demo test test-arm test-windows lint docs bench bench-long

demo: $(VENV)/has-fast
	$(BIN)/tapeloom demo

test: $(VENV)/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Under emulation, and slow: see docs/contributing.md. ARGS go to pytest.
test-arm test-windows: test-%: | $(BIN)/python
	PYTHON=$(BIN)/python tests/platforms/$* $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-bench $(OLD_JAX)/ready
	$(BIN)/python -m pip install --quiet --no-deps contrib/tapeloom-more-optimizers
	$(BENCH)/steps.py
	$(BENCH)/untuned.py
	$(BENCH)/recurrences.py --old-jax $(OLD_JAX)
	$(BENCH)/recurrences.py --old-jax $(OLD_JAX) 'ctc*' 'crf*'
	$(BENCH)/estimation.py --old-jax $(OLD_JAX)
	$(BENCH)/mixed.py
	$(BENCH)/forward_only.py
	$(BENCH)/cliffs.py
	$(BENCH)/overheads.py
	$(BENCH)/footprint.py
	$(BENCH)/checkpoints.py
	$(BENCH)/growth.py
	$(BENCH)/growth_of_tasks.py
	$(BENCH)/mpi_scaling.py

# These need data: see docs/performance.md.
bench-long: $(VENV)/has-bench
	$(BENCH)/text_quality.py
	$(BENCH)/table_accuracy.py
	$(BENCH)/fashion_mnist.py
	$(BENCH)/real_size.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# The last JAX that runs small loops quickly.
$(OLD_JAX)/ready: | $(BIN)/python
	$(BIN)/python -m venv $(OLD_JAX)
	$(OLD_JAX)/bin/python -m pip install --quiet jax==0.4.31 jaxlib==0.4.31
	touch $@
