PYTHON ?= python3
FAISS ?= faiss-cpu
BIN := .venv/bin
# The tests' tensors are small, so two processes of one thread beat one of two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

.PHONY: demo test test-recipes lint install

demo: install
	$(BIN)/reidkit train --config projects/swift/toy.yaml

test: install
	$(PYTEST) --dist loadfile

test-recipes: install
	$(PYTEST) --dist worksteal tests/test_learning.py tests/test_journey.py tests/test_recipes.py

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
