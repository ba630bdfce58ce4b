PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

demo: .venv/installed-export
	$(BIN)/toolkit label examples/requests.jsonl --overwrite \
		--labels weather,lost_luggage,recipe,flight_status,credit_score,play_music
	@head -n 3 examples/requests.labeled.jsonl

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q

# The tests' extra needs a C++ compiler, for hnswlib. The demo's does not.
.venv/installed-%: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
