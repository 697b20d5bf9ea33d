# Each target builds its own environment. For another Python: make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Each worker takes neighbouring tests, which share compiled solves, and an idle one takes half of what another has left.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-portable test-xla test-lockstep test-arm test-cuda test-install lint docs bench launches report accelerator

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable . --group dev
	touch $@

demo: $(READY)
	$(BIN)/python examples/lynx_hare.py

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

# Some of every area, and most of what leans on JAX's internals: for a second version of JAX.
test-portable: $(READY)
	$(PYTEST) -k "not slow or accelerators or symbolic or each_member or refused" \
		tests/released tests/core tests/loop tests/native/test_backend.py tests/native/test_fallback.py \
		tests/native/test_programs.py tests/native/test_arrays.py tests/scipy/test_solve_ivp.py \
		tests/scipy/test_recording.py tests/adjoints/test_adjoints.py tests/api/test_ensemble.py \
		tests/api/test_failure.py tests/bvp/test_derivatives.py tests/delays/test_derivatives.py \
		tests/driver/test_events.py tests/driver/test_progress.py tests/events/test_knots.py \
		tests/events/test_random_fields.py tests/replace/test_install.py tests/stiff/test_dae.py \
		tests/stiff/test_linear_algebra.py tests/system/test_higher_index.py tests/system/test_implicit.py \
		tests/system/test_steady.py tests/terms

test-xla: $(READY)
	ODESOLVE_BACKEND=xla $(PYTEST) --optimised -m xla

# Batches, as a GPU or a TPU runs them.
test-lockstep: $(READY)
	$(PYTEST) --lockstep -m "not slow" -k "(batch or vmap or member) and not Lanes" \
		tests/adjoints tests/api tests/driver/test_events.py tests/events tests/stiff tests/stochastic

# ARM64's machine code, under QEMU.
test-arm: $(READY)
	.ci/arm $(BIN)/uv -m pytest -q -n 2 --dist worksteal tests/native/test_any_processor.py tests/native/test_elementwise.py \
		-m "not slow or optimised"

# JAX's CUDA plugin compiles with no GPU, given `ptxas` on the PATH. It is kept apart, as JAX would look for a device.
CUDA := JAX_PLATFORMS=cpu PYTHONPATH=build/cuda
build/cuda: $(READY)
	version=$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)"); rm -rf $@; \
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $@ \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version

test-cuda: build/cuda
	$(CUDA) $(PYTEST) tests/loop/test_h100.py

# Diffrax's stiff gradient holds a check that calls Python, which needs a device. With this setting it gives NaN instead.
launches: build/cuda
	$(CUDA) EQX_ON_ERROR=nan $(BIN)/python -m benchmarks launches

# The README's example, from a wheel and from a git URL, each in an empty environment outside the checkout.
test-install: $(READY)
	.ci/install $(BIN)/uv $(BIN)/python

docs: $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group docs
	$(BIN)/sphinx-build -q -E -W --keep-going docs build/docs

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The compiled peers need a C compiler, gfortran, and SUNDIALS 7 in SUNDIALS_PREFIX: see docs/benchmarks.md
bench: $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group peers
	$(BIN)/python -m benchmarks

# JAX's build depends on the device, so this alone uses the environment that it finds. For options, pass ARGS=--help.
accelerator:
	$(PYTHON) .ci/accelerator $(ARGS)

# The manual's figures are those of the newest JAX, which needs Python 3.12.
report: launches
	$(MAKE) bench PYTHON=$$(.ci/python 3.12) VENV=.venv-3.12
