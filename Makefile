PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COLAB := $(VENV)/colab
BACKENDS := jax tensorflow torch
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -p no:cacheprovider --durations=10
OLDEST_BACKEND ?= torch
CORE := tests/models/test_vit.py tests/models/test_compile.py tests/models/test_savings.py \
	tests/test_formats.py tests/data/test_keras_cv.py

RUNS := tests/training tests/tasks tests/evaluation
BENCHMARKS := tests/test_benchmark_scripts.py
QUICK_models := tests/models tests/layers tests/optimization tests/inspection tests/test_inference.py
QUICK_data := tests/data tests/test_images.py tests/test_formats.py tests/test_interface.py \
	tests/test_structure.py --ignore tests/data/test_tfds.py
IN_PARALLEL := --jobs=2 --keep-going $(if $(filter output-sync,$(.FEATURES)),--output-sync)

# Packages are installed uncompiled, and Python compiles only those modules that the tests import.
# If it could not keep the result, each of the tests' many processes would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo wheel test lint test-any test-any-runs test-any-others test-benchmarks test-colab \
	test-oldest test-quick test-quick-models test-quick-data test-slow $(BACKENDS:%=test-%)

demo: $(VENV)/.package
	$(BIN)/keras-vit train --output runs/demo

wheel: | $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

# The longest jobs come first, so that both cores finish together.
test: | $(BIN)/python
	$(MAKE) $(IN_PARALLEL) test-any-runs test-tensorflow test-any-others test-jax \
		test-torch test-benchmarks test-oldest lint

test-quick: lint
	$(MAKE) $(IN_PARALLEL) test-quick-models test-quick-data

test-quick-models test-quick-data: test-quick-%: $(VENV)/.tests
	KERAS_BACKEND=torch $(PYTEST) -m "not slow and not hub" $(QUICK_$*)

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo tests/imports.toml

$(BACKENDS:%=test-%): test-%: $(VENV)/.tests
	KERAS_BACKEND=$* $(PYTEST) -m "not any_backend and not slow"

# Tests that do not depend on the backend run on PyTorch alone, which has no compile time.
test-any: test-any-runs test-any-others test-benchmarks

test-any-runs: $(VENV)/.tests
	KERAS_BACKEND=torch $(PYTEST) -m "any_backend and not slow" $(RUNS)

test-any-others: $(VENV)/.tests
	KERAS_BACKEND=torch $(PYTEST) -m "any_backend and not slow" $(RUNS:%=--ignore %) \
		--ignore $(BENCHMARKS)

test-benchmarks: $(VENV)/.tests
	KERAS_BACKEND=torch $(PYTEST) -m "any_backend and not slow" $(BENCHMARKS)

# The oldest Keras that is declared, and KerasCV, lie in a folder that comes first on the path.
test-oldest: $(VENV)/.oldest
	PYTHONPATH=$(abspath $(VENV))/oldest KERAS_BACKEND=$(OLDEST_BACKEND) $(PYTEST) $(CORE)

# A fresh environment with Colab's versions, which the notebooks' install cell then completes.
test-colab: wheel
	rm -rf $(COLAB)
	$(PYTHON) -m venv $(COLAB)
	$(COLAB)/bin/python -m pip install --quiet --no-compile --requirement tests/colab/versions.txt
	$(COLAB)/bin/python -m pytest -q -p no:cacheprovider --confcutdir tests/colab tests/colab

test-slow: $(VENV)/.tests test-colab
	KERAS_BACKEND=torch $(PYTEST) -m slow
	KERAS_BACKEND=jax $(PYTEST) -m "slow and not any_backend"
	KERAS_BACKEND=tensorflow $(PYTEST) -m "slow and not any_backend"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.tests: pyproject.toml tests/without_dependencies.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[test,export,heic,text]"
	$(BIN)/python -m pip install --quiet --no-deps --requirement tests/without_dependencies.txt
	touch $@ $(VENV)/.package

$(VENV)/.oldest: $(VENV)/.tests
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/oldest \
		keras==3.12.0 keras-cv==0.9.0
	touch $@
