PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Python compiles only the modules that it imports, which saves minutes over pip compiling all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint install

demo: $(INSTALLED)
	$(BIN)/compress run $(MODEL) -o smol-4bit --overwrite
	$(BIN)/compress eval smol-4bit
	$(BIN)/compress generate smol-4bit "Why is the sky blue?"

# Idle threads must sleep, or the two processes would spin on each other's cores.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(shell find compress -name '*.cpp' -o -name '*.h')
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
