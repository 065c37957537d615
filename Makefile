# make run                     serve; ARGS="--model FILE" passes flags on
# make test                    run the tests; ARGS="-k name" passes flags on
# make test-quick              run the quick ones, in about a minute
# make test-systemd            test the unit under a real user manager, in a QEMU guest
# CONTRIBUTING.md has the other targets.
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
NATIVE_SOURCES := $(shell find engine/csrc engine/moe_engine/include -type f -name '[!.]*' ! -name '*.pyc')

# CUDA 13 needs NVIDIA's driver 580 or later.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
                  | sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA_EXTRA := $(shell [ "$(or $(DRIVER),580)" -lt 580 ] && echo cuda12)
INSTALLED := $(VENV)/.installed$(CUDA_EXTRA)
TEST_INSTALLED := $(INSTALLED)-test

# An editable install remembers each module's path. It finds new files, but none that has moved, as
# when a module becomes a package. So $(INSTALLED) lists the paths, and expires once one is gone.
list_paths = { pwd -P; printf '%s\n' $(NATIVE_SOURCES); find engine gateway tui -name '[!.]*.py'; }
MOVED := $(shell [ -s $(INSTALLED) ] && ! $(list_paths) | grep -qvxFf - $(INSTALLED) || echo moved)

# Some tests read a card's whole memory, so with a card they take turns.
JOBS ?= $(if $(DRIVER),0,auto)

# The tests start hundreds of processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

fail = { echo "$(1)" >&2; exit 1; }
# What some extras need. Installing them as ".[extra]" would compile the kernels again.
requirements_of = $(BIN)/python -c 'import sys, tomllib; \
    extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
    print(*(each for name in sys.argv[1:] for each in extras[name]), sep="\n")' $(1)

.PHONY: run install test-tools test test-quick lint stub prerequisites moved
.PHONY: test-systemd test-emulated test-install test-sanitizers test-asan test-tsan fuzz

run: $(INSTALLED)
	@exec $(BIN)/python -m moe_gateway $(ARGS)

install: $(INSTALLED)

test-tools: $(TEST_INSTALLED)

test: $(TEST_INSTALLED)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest \
	    -n $(JOBS) --maxprocesses 4 --dist loadfile -ra $(ARGS)

# tests/support/fixtures/quick.py says what is left out.
test-quick: $(TEST_INSTALLED)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest \
	    -n auto --maxprocesses 4 --dist loadfile -q --quick $(ARGS)

GUEST_PYTEST := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -p pytest_timeout \
                -p no:cacheprovider --noconftest tests/system/guest_checks.py
# The guest shares this folder read-only, and is too slow to write a model or bytecode itself.
test-systemd: $(TEST_INSTALLED)
	@mkdir -p build && chmod a+rx build  # the tests make it private, and the guest has its own user
	@$(BIN)/python -m benchmarks.standin --size tiny build/guest.gguf
	@$(BIN)/python -m compileall -q engine gateway
	@$(BIN)/python -c 'import moe_engine.worker, moe_gateway.daemon.launch, moe_gateway.ctl'
	@$(BIN)/python -c 'import moe_gateway.ctl.doctor.checkup, moe_gateway.systemd.installation'
	@env $(GUEST_PYTEST) --collect-only >/dev/null
	GUEST_MEM=1536 GUEST_TIMEOUT=7200 tests/system/systemd-guest.sh . env DISPOSABLE_GUEST=1 \
	    $(GUEST_PYTEST) -v -x -s --timeout 1800 $(ARGS)

# Each kind goes into a clean environment outside the checkout. `git` has only what is committed.
# `oldest` is the wheel with every direct dependency at its lower bound.
FROM ?= wheel oldest sdist git
test-install: $(TEST_INSTALLED)
	@set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; for kind in $(FROM); do \
	    echo "Installing from $$kind"; form=$$kind; pins=; \
	    [ $$kind != oldest ] || { form=wheel; pins=$$($(BIN)/python -m tests.support.lower_bounds); }; \
	    source="$$folder/$$form-package/*"; \
	    case $$form in \
	        git) source="git+file://$(CURDIR)";; \
	        *) [ -d "$$folder/$$form-package" ] \
	               || $(BIN)/python -m build --$$form -o "$$folder/$$form-package" >"$$folder/log" 2>&1 \
	               || { cat "$$folder/log"; exit 1; };; \
	    esac; \
	    $(PYTHON) -m venv --without-pip "$$folder/$$kind"; \
	    $(PIP) --python "$$folder/$$kind" install -q --no-compile $$source $$pins; \
	    INSTALLED="$$folder/$$kind" $(BIN)/python -m pytest -q tests/system/test_installation.py \
	        $${pins:+-k "not cuda12"}; \
	done

# STARTER=FILE saves converting the starter model.
test-emulated: $(TEST_INSTALLED)
	$(BIN)/python -m pytest -q -s tests/system/emulated_starter.py $(ARGS)

# tests/sanitized.txt lists the tests.
test-sanitizers: test-asan test-tsan
test-asan: SANITIZER := address
test-tsan: SANITIZER := thread
test-asan test-tsan: test-%: $(TEST_INSTALLED)
	@$(PIP) install -q --no-deps --upgrade --target build/$* . -Cbuild-dir=build/$*-objects \
	    -Cinstall.strip=false -Ccmake.build-type=RelWithDebInfo \
	    -Ccmake.define.CMAKE_CXX_FLAGS="-g1 -fsanitize=$(SANITIZER)" -Ccmake.define.OPTIMISE=-O1
	ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1 setarch -R env \
	    LD_PRELOAD="$$($(CXX) -print-file-name=lib$*.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    $(BIN)/python -m tests.support.fuzzing.sanitized build/$*/moe_engine/_native*.so \
	    -q -s -x --timeout 1800 -k "not llama_cpp and not transformers" $(ARGS)

# ARGS picks some of the targets in tests/support/fuzzing/targets.py.
FUZZ_SECONDS ?= 60
fuzz: $(TEST_INSTALLED)
	@$(PIP) install -q atheris
	$(BIN)/python -m tests.support.fuzzing.fuzz $(FUZZ_SECONDS) $(ARGS)

# Run this after changing engine/csrc/bindings or a header that it exports.
stub: $(TEST_INSTALLED)
	$(BIN)/python -m tests.support.engine.native_stub

lint: $(TEST_INSTALLED)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

$(INSTALLED): pyproject.toml $(NATIVE_SOURCES) $(MOVED)
	@$(MAKE) --no-print-directory prerequisites
	@echo "Installing into $(VENV) and compiling the CPU kernels, which takes a few minutes"
	@$(PIP) install -q -e ".$(if $(CUDA_EXTRA),[$(CUDA_EXTRA)])"
	@$(list_paths) >$@

# The tests use torch on the CPU only, and PyPI's build brings gigabytes of CUDA libraries. So try
# pip's local wheels and PyTorch's CPU index first.
$(TEST_INSTALLED): $(INSTALLED)
	@echo "Installing the test tools into $(VENV)"
	@$(PIP) install -q --no-deps --no-compile --no-index torch 2>/dev/null \
	    || $(PIP) install -q --no-deps --no-compile --retries 1 torch \
	           --index-url https://download.pytorch.org/whl/cpu 2>/dev/null \
	    || true
	@$(call requirements_of,test $(CUDA_EXTRA)) | $(PIP) install -q --no-compile -r /dev/stdin
	@touch $@

prerequisites:
	@command -v $(firstword $(CXX)) >/dev/null \
	    || $(call fail,There is no C++ compiler; install one (apt install g++) or set CXX)
	@echo '#include <span>' | $(CXX) -std=c++20 -fsyntax-only -x c++ - 2>/dev/null \
	    || $(call fail,$(CXX) cannot compile C++20; install g++ 10 or later and set CXX to it)
	@$(PIP) --version >/dev/null 2>&1 || { \
	    $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	        || $(call fail,$(PYTHON) is missing or older than 3.11; install a newer one and add PYTHON=python3.12); \
	    $(PYTHON) -c 'import venv, ensurepip' 2>/dev/null \
	        || $(call fail,$(PYTHON) lacks its venv module; install it (apt install python3-venv)); \
	    $(PYTHON) -m venv $(VENV); }
	@test -f "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" \
	    || $(call fail,Python's C headers are missing; install them (apt install python3-dev))
