PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
PYTEST_FLAGS := -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-oldest gpu-check vllm-check lint lock

demo: .venv/run.stamp
	$(BIN)/python examples/demo/task.py runs/demo-prompts
	$(BIN)/tetherlm grpo --config examples/demo/grpo.toml --overwrite

test: .venv/dev.stamp
	$(BIN)/pytest $(PYTEST_FLAGS)

test-oldest: $(OLDEST)/stamp
	$(OLDEST)/bin/pytest $(PYTEST_FLAGS) $(FLAGS)

gpu-check: .venv/dev.stamp
	$(BIN)/python -m benchmarks.gpu_check $(FLAGS)

vllm-check: .venv/dev.stamp
	$(BIN)/python -m benchmarks.vllm_check $(VLLM_PYTHON) $(FLAGS)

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

# The lowest versions that pyproject.toml allows and that work together, and then the newest tools.
$(OLDEST)/stamp: EXTRAS = $(shell sed -n 's/.*"tetherlm\[\(.*\)\]".*/\1/p' pyproject.toml)
$(OLDEST)/stamp: pyproject.toml
	@echo "Installing into $(OLDEST). With PyTorch's CUDA build, that is several GB."
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install -q --disable-pip-version-check uv
	$(OLDEST)/bin/uv pip install -q -p $(OLDEST) --compile-bytecode --resolution lowest-direct -r pyproject.toml --extra $(EXTRAS)
	$(OLDEST)/bin/uv pip install -q -p $(OLDEST) --compile-bytecode -e '.[dev]'
	@touch $@
