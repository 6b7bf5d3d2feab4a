PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu-check lint lock

demo: .venv/run.stamp
	$(BIN)/python examples/demo/task.py runs/demo-prompts
	$(BIN)/tetherlm grpo --config examples/demo/grpo.toml --overwrite

test: .venv/dev.stamp
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

gpu-check: .venv/dev.stamp
	$(BIN)/python -m benchmarks.gpu_check $(FLAGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what is installed now. A local build tag, such as +cpu, is left to each machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+[a-z0-9.]*$$//' > requirements.lock

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "tetherlm needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing into .venv. The first time, this takes a minute or two."
	$(BIN)/pip install -q --disable-pip-version-check -c requirements.lock -e .
	@touch $@

.venv/dev.stamp: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(BIN)/pip install -q --disable-pip-version-check -c requirements.lock -e '.[dev]'
	@touch $@ .venv/run.stamp
