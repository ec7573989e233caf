PYTHON ?= python3
FAISS ?= faiss-cpu
BIN := .venv/bin

.PHONY: demo test test-recipes lint install

demo: install
	$(BIN)/reidkit train --config projects/otla/toy.yaml

test: install
	$(BIN)/pytest

test-recipes: install
	$(BIN)/pytest tests/test_recipes.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev,$(FAISS)]'
	touch $@
