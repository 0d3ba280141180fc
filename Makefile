# Every target does its own set-up, in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet
SOURCES := $(shell find src -type f -not -name '*.pyc') meson.build meson.options
# One core, and the BLAS kernels that NumPy would pick for itself.
ONE_CORE := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1
SANITIZED_BUILD = CC=gcc $(PIP) --no-build-isolation --no-deps --upgrade --target build/$@/site -Cbuild-dir=build/$@/objects \
	-Csetup-args=-Doptimization=1 -Csetup-args=-Dc_args=-g1
SANITIZED_TESTS = PYTHONPATH=$(abspath build/$@/site) $(PY) -m pytest --capture=sys
# Under -j, ninja would look for make's job server, which pip does not pass on.
unexport MAKEFLAGS

.PHONY: install demo test test-slow test-platforms test-packaging test-long lint docs
.PHONY: sanitize sanitize-memory sanitize-threads bench bench-check bench-compare peers clean

install: $(VENV)/.installed

demo: install
	$(PY) -m cohercast demo

# BLAS's threads spin while they wait, which starves the other processes.
test: $(VENV)/.tests install
	OPENBLAS_NUM_THREADS=1 $(PY) -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

test-slow: test-platforms test-packaging test-long

test-platforms test-packaging: test-%: $(VENV)/.tests install
	$(PY) -m pytest -m slow tests/test_$*.py

test-long: $(VENV)/.tests install
	$(PY) -m pytest -m slow --ignore=tests/test_platforms.py --ignore=tests/test_packaging.py

lint: $(VENV)/.lint $(VENV)/.tests
	ruff check .
	ruff format --check .
	cython-lint $$(find src examples -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')
	mypy

docs: $(VENV)/.docs $(VENV)/.tests install
	$(PY) -m sphinx --quiet --fresh-env --fail-on-warning docs build/docs

sanitize: sanitize-memory sanitize-threads

sanitize-memory: $(VENV)/.tests
	$(SANITIZED_BUILD) -Csetup-args=-Db_sanitize=address,undefined -Csetup-args=-Dbounds_checks=true .
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
		$(SANITIZED_TESTS) $(patsubst %,tests/test_%.py,online online_hard_inputs twin intervals changes migration \
		feedback combining windows fleets saved batch scoring reference_error evaluation summaries properties arguments)

# ThreadSanitizer needs fixed addresses, and can follow neither BLAS's threads nor those of a forked child.
# The Ctrl-C tests poll `ticks` from a second thread, which takes no lock.
sanitize-threads: $(VENV)/.tests
	$(SANITIZED_BUILD) -Csetup-args=-Db_sanitize=thread -Csetup-args=-Dbaseline_only=true .
	setarch --addr-no-randomize env LD_PRELOAD="$$(gcc -print-file-name=libtsan.so)" OPENBLAS_NUM_THREADS=1 \
		TSAN_OPTIONS=halt_on_error=1 $(SANITIZED_TESTS) tests/test_threads.py tests/test_fleets.py -k 'not fork and not ctrl_c'

bench: $(VENV)/.tests install
	$(ONE_CORE) $(PY) -m pytest benches --benchmark-quiet $(ARGS)

bench-check: $(VENV)/.tests install
	$(PY) -m pytest benches --benchmark-disable

bench-compare: $(VENV)/.tests
	$(ONE_CORE) $(PY) -m benches.compare $(or $(BASE),$(error give BASE=<commit>)) $(or $(HEAD),HEAD)

peers: $(VENV)/.build
	$(PIP) --group peers

clean:
	rm -rf build $(VENV)

$(VENV)/.build: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --group build
	touch $@

$(VENV)/.installed: $(VENV)/.build $(SOURCES)
	@echo 'Building cohercast; the first time takes a few minutes.'
	$(PIP) --no-build-isolation -Cbuild-dir=build/main '.[demo]'
	touch $@

# The test packages go first, since they may change NumPy, and with it the build.
$(VENV)/.tests: $(VENV)/.build
	$(PIP) --group test
	$(PIP) --no-build-isolation -Cbuild-dir=build/main '.[all]'
	touch $@

$(VENV)/.lint: $(VENV)/.build
	$(PIP) --group lint
	touch $@

$(VENV)/.docs: $(VENV)/.build
	$(PIP) --group docs
	touch $@
