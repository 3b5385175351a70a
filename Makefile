# `make train`, `make test`, `make lint` and `make memcheck` use PYTHON if it has every package that
# they need, and otherwise set up .venv. They pass ARGS on, as in `make test ARGS="-k dispatcher"`.
PYTHON ?= python3
ARGS ?=
WORKERS ?= $(if $(GPU),0,2)

NVCC := $(shell command -v nvcc || command -v "$${CUDA_HOME:-/usr/local/cuda}/bin/nvcc")
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
CUDA_SOURCES = $(shell find ep_layers/csrc -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')
VENV_PYTHON = $(CURDIR)/.venv/bin/python
PROGRAMS = $(CURDIR)/build/programs
PIP_INSTALL = scripts/install "$(VENV_PYTHON)"
unexport PYTHONDONTWRITEBYTECODE

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
MAKEFLAGS += --no-print-directory
.PHONY: train test lint memcheck _venv
.PHONY: _train _test _main _install _megatron _torchtitan _lint _extension _memcheck _programs

test lint: EXTRAS = dev
memcheck: EXTRAS = test
train test lint memcheck:
	@python=$$(command -v "$(PYTHON)") || { echo "There is no $(PYTHON)." >&2; exit 1; }; \
	programs=$$(dirname "$$python"); \
	if ! "$$python" scripts/missing.py $(EXTRAS) >/dev/null 2>&1; then \
		$(MAKE) _venv EXTRAS=$(EXTRAS) || exit; python="$(VENV_PYTHON)"; \
	fi; \
	PATH="$$(dirname "$$python"):$$programs:$$PATH:$(PROGRAMS)/usr/bin" $(MAKE) _$@ PYTHON="$$python"

_venv: .venv/bin/python
	@.venv/bin/python -c "import packaging" 2>/dev/null || $(PIP_INSTALL) packaging
	.venv/bin/python scripts/missing.py $(EXTRAS) >.venv/missing.txt || $(PIP_INSTALL) -r .venv/missing.txt

# It borrows the packages of a PYTHON that has PyTorch. --system-site-packages would not, where
# PYTHON is itself in a virtual environment.
.venv/bin/python:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or later is needed; name one, as in make PYTHON=python3.12")'
	"$(PYTHON)" -m venv .venv
	@if "$(PYTHON)" -c "import torch" 2>/dev/null; then \
		"$(PYTHON)" -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
			>"$$(echo .venv/lib/*/site-packages)/borrowed.pth"; \
	fi

# In the targets below, PYTHON has every package.

_train: $(if $(GPU),_extension)
	"$(PYTHON)" -m ep_layers.tools launch --ranks 2 examples/pretrain.py $(ARGS)

ifdef ARGS
_test: _lint _extension _programs
	"$(PYTHON)" -m pytest -q $(ARGS)
else
# Four lanes run side by side, and the main one's output comes last. OpenMP's threads and gloo's
# spin while they wait, which is costly when the cores are shared.
_test:
	@mkdir -p build && : >build/pytest.log
	@echo "Running side by side: lint, install, megatron, torchtitan, main"
	@OMP_NUM_THREADS=1 PYTHONPATH="$$PYTHONPATH:$(CURDIR)/tests/startup" chrt --batch 0 \
		$(MAKE) --jobs --keep-going --output-sync=target _lint _install _megatron _torchtitan _main; \
		status=$$?; cat build/pytest.log; exit $$status
endif

# Without a GPU only the install lane needs the extension, so nothing else waits for it.
INSTALL_TESTS = tests/test_install.py tests/csrc/test_bindings.py tests/csrc/test_watchdog.py
OTHER_LANES = $(INSTALL_TESTS) tests/integrations/torchtitan $(if $(GPU),,tests/integrations/megatron)
_main: _programs $(if $(GPU),_extension)
	@"$(PYTHON)" -m pytest -q -n $(WORKERS) --dist worksteal $(OTHER_LANES:%=--ignore %) \
		>build/pytest.log 2>&1

_install: _extension
	"$(PYTHON)" -m pytest -q $(INSTALL_TESTS)

_megatron:
	PYTHON="$(PYTHON)" scripts/test-megatron

_torchtitan:
	PYTHON="$(PYTHON)" scripts/test-torchtitan

_lint:
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	@clang-format --dry-run --Werror $(CUDA_SOURCES) </dev/null && echo "clang-format: no changes"

_extension:
	$(if $(NVCC),"$(PYTHON)" setup.py build_ext --inplace,@echo "No nvcc: the CUDA kernels are not built.")

# spin is unpacked from the system's apt sources, which needs no root. The tests that use ip need
# root, so only CI installs it. Without either program, its tests are skipped, or fail in CI.
APT = apt-get -qq -o Acquire::Retries=0 -o Acquire::http::Timeout=10 \
	-o Dir::State::Lists="$(PROGRAMS)/lists" -o Dir::Cache="$(PROGRAMS)"
_programs:
	-@command -v spin >/dev/null || { mkdir -p "$(PROGRAMS)/lists/partial" && cd "$(PROGRAMS)" && \
		{ $(APT) update; $(APT) download spin; } && dpkg-deb --extract spin_*.deb .; }
ifdef CI
	@command -v ip >/dev/null || { apt-get -qq update; apt-get -qqy install iproute2; } >/dev/null
endif

# Without PyTorch's caching allocator every tensor is an allocation of its own, so that memcheck
# sees an access just outside one. API errors are left out because probing the driver makes some.
_memcheck: _extension
	$(if $(GPU),,$(error make memcheck needs a GPU))
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --target-processes all \
		--report-api-errors no --error-exitcode 1 \
		"$(PYTHON)" -m pytest -q tests/csrc/test_memcheck*.py $(ARGS)
