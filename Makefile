PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
NATIVE_SOURCES := CMakeLists.txt $(shell find compress -name '*.cpp' -o -name '*.h')
PYTEST_OPTIONS := -n 2 --dist loadfile --no-loadscope-reorder
# Idle threads must sleep, or the two processes would spin on each other's cores.
export OMP_WAIT_POLICY := passive
INSTALL := -m pip install --quiet --no-compile
NEWEST_TRITON := 3.9.0

# Python compiles only the modules that it imports, which saves minutes over pip compiling all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-engines pytest lint test-builds test-versions test-all test-packages site install

demo: install
	$(BIN)/compress run $(MODEL) -o smol-4bit --overwrite
	$(BIN)/compress eval smol-4bit
	$(BIN)/compress generate smol-4bit "Why is the sky blue?"

test: lint site pytest

# The sanitizer, ARM and all-GPU builds run only if their sources changed since `make test-builds`.
pytest: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_OPTIONS) -m "$$($(BIN)/python .ci/stamps.py selection)"

# Runs exports in real llama.cpp, Ollama and mlx-lm, which it installs into build/engines.
test-engines: install
	scripts/install_engines.sh build/engines
	ENGINES=build/engines $(BIN)/pytest tests/engines

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, in site/. `scripts/pages.py` rewrites its generated tables.
site: install
	$(BIN)/mkdocs build --strict --quiet

# Builds the wheel and the source archive, and runs each in a clean environment.
test-packages:
	scripts/check_packages.sh build/packages

# Commit .ci/stamps.json afterwards.
test-builds: install
	@command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ \
		|| { echo "Install qemu-user and g++-aarch64-linux-gnu first."; exit 1; }
	$(BIN)/pytest $(PYTEST_OPTIONS) -m "native_builds or gpu_builds"
	$(BIN)/python .ci/stamps.py write native_builds gpu_builds

# The lowest torch, Triton and transformers that the package allows, and the newest Triton.
test-versions: install
	$(PYTHON) -m venv build/lowest
	build/lowest/bin/python $(INSTALL) --constraint constraints-lowest.txt --editable '.[dev]'
	build/lowest/bin/pytest $(PYTEST_OPTIONS) -m "not native_builds and not exhaustive"
	$(BIN)/python $(INSTALL) --no-deps --upgrade --target build/newest triton==$(NEWEST_TRITON)
	PYTHONPATH=build/newest $(BIN)/pytest $(PYTEST_OPTIONS) tests/gpu tests/kernels/test_compiled.py

test-all: lint site test-builds test-versions test-packages
	$(BIN)/pytest $(PYTEST_OPTIONS) -m "not native_builds and not gpu_builds"

# With -j2, the kernels are compiled while the dependencies are unpacked.
install: .venv/has-dependencies .venv/has-package

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-dependencies: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python .ci/requirements.py > .venv/requirements.txt
	$(BIN)/python $(INSTALL) --constraint constraints.txt --requirement .venv/requirements.txt
	touch $@

.venv/has-package: pyproject.toml $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/python $(INSTALL) --no-deps --editable .
	touch $@
