PYTHON ?= python3
BIN := .venv/bin
# Tests outnumber the cores, so idle threads must not spin.
SHARING := PYTHONPATH=$(CURDIR)/tests/startup OMP_WAIT_POLICY=passive
# The tests of one file share processes, so a file stays with one worker.
BY_FILE := --dist loadfile --no-loadscope-reorder
SIDE_BY_SIDE := --numprocesses 3 $(BY_FILE)
OFFLINE := tests/support/offline
TIMED := tests/full/test_projection.py

.PHONY: install demo lint test test-full test-lowest-core test-lowest bench gpu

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
	$(SHARING) $(BIN)/pytest $(SIDE_BY_SIDE)

# Needs root, and the programs that .ci/run installs. A worker's only network is its own loopback.
test-full: install
	$(SHARING) $(BIN)/pytest -m full --ignore $(TIMED) $(BY_FILE) \
		--tx '2*popen//python=$(OFFLINE) $(CURDIR)/$(BIN)/python'
	$(SHARING) $(OFFLINE) $(BIN)/pytest -m full $(TIMED)

# The oldest torch and transformers that pyproject.toml allows, in an environment of its own.
.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet torch==2.6.0 torchvision==0.21.0 \
		'transformers==4.57.*' --editable '.[dev]'
	@touch $@

test-lowest-core: .venv-lowest/installed
	$(SHARING) .venv-lowest/bin/pytest $(SIDE_BY_SIDE) tests/compression

# Two tests fail there even without compression: a compiled model ends up to 3% from a plain one,
# and the stock Trainer cannot resume on several CPUs.
test-lowest: .venv-lowest/installed
	$(SHARING) .venv-lowest/bin/pytest $(SIDE_BY_SIDE)
	$(SHARING) .venv-lowest/bin/pytest -m full --numprocesses 2 $(BY_FILE) \
		$(addprefix tests/,gpu jobs released sites takeover trainers workloads) \
		-k 'not test_a_compiled_job and not (checkpoints_with_ddp and with_a_trainer)'

# Needs root. The default step of a plain script at 1 Gbit/s, over one with no exchange.
bench: install
	$(BIN)/python -m benchmarks.speed.step

# Installs nothing: any Python that has torch and Triton will do. Takes DATA=FOLDER and PARTS='a b'.
gpu:
	$(PYTHON) -m harness.gpu $(PARTS) $(if $(DATA),--data '$(DATA)')
