PYTHON ?= python3
BIN := .venv/bin
# The tests of one file share processes, so a file stays with one worker.
SIDE_BY_SIDE := --numprocesses 2 --dist loadfile
# These race against time limits, or count the bytes on loopback.
ALONE := tests/full tests/trainers/test_contract.py
OFFLINE := unshare --net --mount sh -c 'ip link set lo up && exec "$$@"' sh

.PHONY: install demo lint test test-full test-lowest bench gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q gsbp_ray api harness tests
	@touch $@

demo: install
	$(BIN)/gsbp demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m benchmarks.report --check

test: install
	$(BIN)/pytest $(SIDE_BY_SIDE)

# Needs root, and the programs that .ci/run installs. Loopback is its only network.
test-full: install
	$(OFFLINE) $(BIN)/pytest -m full $(addprefix --ignore ,$(ALONE)) $(SIDE_BY_SIDE)
	$(OFFLINE) $(BIN)/pytest -m full $(ALONE)

# The oldest torch and transformers that pyproject.toml allows, in an environment of its own.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install torch==2.6.0 torchvision==0.21.0 'transformers==4.57.*' --editable '.[dev]'
	.venv-lowest/bin/pytest $(SIDE_BY_SIDE)
	.venv-lowest/bin/pytest -m full tests/trainers

# Needs root. The default step of a plain script at 1 Gbit/s, over one with no exchange.
bench: install
	$(BIN)/python -m benchmarks.speed.step

# Installs nothing: any Python that has torch and Triton will do.
gpu:
	$(PYTHON) -m unittest --verbose tests.gpu.test_gpu
	$(PYTHON) -m benchmarks.gpu
