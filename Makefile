PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The oldest base install that fedward supports. Without that Python, its tests skip.
OLDEST ?= python3.10
OLDEST_VENV := .venv-oldest

.PHONY: demo test lint

demo: $(VENV)/.bench
	$(BIN)/fedward simulate --rounds 50 --out demo

test: $(VENV)/.dev $(if $(shell $(OLDEST) -V 2>/dev/null),$(OLDEST_VENV)/.installed)
	OTHER_PYTHON=$$(ls $(abspath $(OLDEST_VENV))/bin/python 2>/dev/null) $(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# A stamp file for each extra, so that it is installed once.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(OLDEST_VENV)/.installed: pyproject.toml
	$(OLDEST) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/pip install --quiet --editable . tflite-runtime 'numpy<2'
	$(OLDEST_VENV)/bin/pip uninstall --quiet --yes ai-edge-litert
	touch $@
