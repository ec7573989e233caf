PYTHON ?= python3
FAISS ?= faiss-cpu
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/reidkit train --config projects/otla/toy.yaml

test: install
	$(BIN)/pytest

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
