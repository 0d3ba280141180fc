# Every target does its own set-up, in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet
SOURCES := $(shell find src -type f -not -name '*.pyc') meson.build meson.options
# One core, and the BLAS kernels that NumPy would pick for itself.
ONE_CORE := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1

.PHONY: install demo test test-slow test-packaging lint docs sanitize bench bench-check bench-compare peers clean

install: $(VENV)/.installed

demo: install
	$(PY) -m cohercast demo

test: $(VENV)/.tests install
	$(PY) -m pytest

test-slow: $(VENV)/.tests install
	$(PY) -m pytest -m slow

test-packaging: $(VENV)/.tests install
	$(PY) -m pytest -m slow tests/test_packaging.py

lint: $(VENV)/.lint $(VENV)/.tests
	ruff check .
	ruff format --check .
	cython-lint $$(find src examples -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')
	mypy

docs: $(VENV)/.docs $(VENV)/.tests install
	$(PY) -m sphinx --quiet --fresh-env --fail-on-warning docs build/docs

sanitize: $(VENV)/.tests
	CC=gcc $(PIP) --no-build-isolation --no-deps --upgrade --target build/sanitize/site -Cbuild-dir=build/sanitize/objects \
		-Csetup-args=-Db_sanitize=address,undefined -Csetup-args=-Dbounds_checks=true -Csetup-args=-Doptimization=1 \
		-Csetup-args=-Dc_args=-g .
	PYTHONPATH=$(abspath build/sanitize/site) LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
		$(PY) -m pytest --capture=sys $(addprefix tests/test_,$(addsuffix .py,\
		online online_hard_inputs twin intervals changes migration feedback combining fleets \
		saved batch scoring reference_error evaluation summaries properties arguments))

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
	$(PIP) 'pip>=25.1'
	$(PIP) --group build
	touch $@

$(VENV)/.installed: $(VENV)/.build $(SOURCES)
	@echo 'Building cohercast; the first time takes a minute or two.'
	$(PIP) --no-build-isolation -Cbuild-dir=build/main '.[demo]'
	touch $@

$(VENV)/.tests: $(VENV)/.build
	$(PIP) --no-build-isolation -Cbuild-dir=build/main --group test '.[all]'
	touch $@

$(VENV)/.lint: $(VENV)/.build
	$(PIP) --group lint
	touch $@

$(VENV)/.docs: $(VENV)/.build
	$(PIP) --group docs
	touch $@
