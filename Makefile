PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check-install

demo: .venv/installed-export
	$(BIN)/toolkit label examples/requests.jsonl --overwrite \
		--labels weather,lost_luggage,recipe,flight_status,credit_score,play_music
	@head -n 3 examples/requests.labeled.jsonl

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

# Installs the built wheel and the last commit as a user would. PYTHONS names further interpreters for the base install.
check-install: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m tests.install_check $(PYTHONS)

# The tests' extra needs a C++ compiler, for hnswlib. The demo's does not.
.venv/installed-%: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
