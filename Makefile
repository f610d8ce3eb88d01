PYTHON ?= python3
BIN := .venv/bin
# uv unpacks the 7 GB of wheels several times faster than pip. It does not read pip's configuration; see its UV_INDEX.
INSTALL_DEV := $(BIN)/uv pip install --python $(BIN)/python

# uv leaves bytecode to the first import, so that only the modules in use are compiled. That import has to store it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint pytest docs

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	$(BIN)/python -m scene4d.experiments.precompile
	touch $@

# The oracles pin NumPy versions that contradict each other; each runs on the one that we install.
.venv/installed-dev: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile uv
	$(INSTALL_DEV) -e ".[dev]"
	$(INSTALL_DEV) --no-deps nuscenes-devkit==1.2.0 pykitti==0.3.1 trackeval==1.3.0 waymo-open-dataset-tf-2-12-0==1.6.7
	$(BIN)/python -m scene4d.experiments.precompile
	touch .venv/installed $@

demo: .venv/installed
	$(BIN)/scene4d train experiment=demo
	$(BIN)/scene4d map input=room

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# xdist would run the files with the fewest tests last, and some of those take a minute.
pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test: lint pytest

# The generated reference pages. A test fails while they are out of date.
docs: .venv/installed-dev
	$(BIN)/python docs/generate_api_reference.py
	$(BIN)/python -m scene4d.experiments.config.reference > docs/reference/config.md
