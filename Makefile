# ONNX Runtime and Ray have no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Optimum and its transformers 4, as a folder to put on the import path. A second environment would need a second torch.
OPTIMUM := .venv/optimum
# uv unpacks torch's CUDA libraries in a fraction of pip's time.
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4

# Packages are compiled as they are first imported. Without that cache, each of the tests' processes compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest references check-install

demo: .venv-demo/installed
	.venv-demo/bin/toolkit label examples/requests.jsonl --overwrite \
		--labels weather,lost_luggage,recipe,flight_status,credit_score,play_music
	@head -n 3 examples/requests.labeled.jsonl

# The static checks use one core, so they run beside the tests.
test: .venv/installed $(OPTIMUM)/installed
	$(MAKE) --jobs 2 --output-sync --no-print-directory lint pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed $(OPTIMUM)/installed
	$(PYTEST) --dist loadfile
	PYTHONPATH="$(CURDIR)/$(OPTIMUM)" $(PYTEST) -p no:huggingface_hub tests/test_export.py

# Writes the manual's references. A test fails while they are out of date.
references: .venv/installed
	$(BIN)/python -m docs.make_references

# Installs the project as users do. PYTHONS names further interpreters for the base install.
check-install: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m tests.install_check $(PYTHONS)

# The tests need a C++ compiler, for hnswlib. The demo does not.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(UV_INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@

$(OPTIMUM)/installed: .venv/installed constraints-optimum.txt
	$(UV_INSTALL) --upgrade --no-deps --target $(OPTIMUM) --requirement constraints-optimum.txt
	touch $@

.venv-demo/installed: pyproject.toml constraints.txt constraints-optimum.txt
	$(PYTHON) -m venv .venv-demo
	awk -F== '!seen[$$1]++' constraints-optimum.txt constraints.txt > .venv-demo/constraints.txt
	.venv-demo/bin/pip install --quiet --no-compile --constraint .venv-demo/constraints.txt --editable '.[optimum]'
	touch $@
