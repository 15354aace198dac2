PYTHON ?= python3
BIN := .venv/bin
# Development is pinned to one torch; the package itself takes any from 2.10.
TORCH := torch==2.13.0
RIGS := $(PYTHON) tests/platforms/rigs.py

.PHONY: demo test lint docs test-base test-platforms test-lowest test-gpu bench

demo: .venv/tasks
	$(BIN)/grukit demo

# Threads that spin would take the cores from the other test processes.
test: .venv/dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --dist worksteal
	OMP_WAIT_POLICY=passive GRUKIT_STRESS=0.1 $(BIN)/pytest -q tests/stress.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in build/docs. A broken link or docstring fails it.
docs: .venv/dev
	$(BIN)/sphinx-build -q --fail-on-warning docs build/docs

# The wheel, with its base requirements alone.
test-base:
	$(PYTHON) -m venv --clear .venv-base
	.venv-base/bin/pip install -q .
	.venv-base/bin/python tests/base_install.py

# Windows under Wine, and Linux on Arm under QEMU.
test-platforms:
	$(RIGS) windows -q -rs tests/platforms
	$(RIGS) aarch64 -q -rs tests/platforms

# The lowest version of each dependency that pyproject.toml allows. TESTS names some tests to run alone.
# Old releases call what their own dependencies have since deprecated, and torch 2.10 warns in its own export.load.
# Left out are the tests that need JAX, and those whose oracle is missing or fails in Keras 3.11 or ONNX 1.17.
NEWER := jax or another_back_end or (keras_graphs and (merged_masks or convolutions or fixed_shapes))
NEWER += or (node_cases and (LpNormalization or RMSNormalization or Resize or Swish))
test-lowest:
	OMP_WAIT_POLICY=passive $(RIGS) lowest -q -n auto --dist worksteal -W ignore::DeprecationWarning \
		-W "ignore:The given buffer is not writable" --ignore tests/gpu --ignore tests/bench \
		--ignore-glob "*/test_jax*" -k "not ($(NEWER))" $(TESTS)

test-gpu: .venv/dev
	GRUKIT_TEST_DEVICE=cuda $(BIN)/pytest -q

bench: .venv/dev
	$(BIN)/pip install -q -e ".[bench]"
	$(BIN)/grukit bench all

.venv/tasks: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e ".[tasks]"
	touch $@

# SpeechBrain's layers are an oracle and a peer. They do not need the torchaudio that it asks for.
.venv/dev: .venv/tasks
	$(BIN)/pip install -q $(TORCH) -e ".[dev]" hyperpyyaml joblib requests
	$(BIN)/pip install -q --no-deps speechbrain==1.1.2
	touch $@
