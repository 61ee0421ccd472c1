# `make demo` and `make test` set everything up first: a virtual environment, and a linker.
PYTHON ?= python3
VENV ?= .venv
# To run on an AMD card, name a ROCm build here, or install one into the environment.
TORCH ?= torch==2.13.0
JOBS ?= 2
VLLM_ENV ?= ../vllm-env

RUN := $(VENV)/bin/python -m
PIP := $(RUN) pip --disable-pip-version-check
APT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq
FIND_LINKER := $(VENV)/bin/python -c \
	'from memhammer._toolchain import find_linker; print("Linker:", find_linker())' 2>/dev/null
# A step prints its own line, and its commands' output only if they fail.
step = echo "$(1)"; output=$$({ $(2); } 2>&1) || { echo "$$output"; exit 1; }
apt_install = $(APT) update && $(APT) install -y $(1)
# Debian's Python cannot put pip into an environment unless python3-venv is installed.
NEW_VENV := $(PYTHON) -m venv $(VENV) || { $(PYTHON) -m venv --without-pip $(VENV) \
	&& $(PYTHON) -m pip --python $(VENV)/bin/python install pip; } \
	|| { $(call apt_install,python3-venv) && $(PYTHON) -m venv $(VENV); }
NO_LINKER := AMD code needs ld.lld 16 or newer: put one on PATH or set ROCM_PATH

.PHONY: demo test test-machine-code test-vllm lint setup

demo: setup
	@$(RUN) memhammer demo

test: setup
	$(RUN) pytest -n $(JOBS) --dist worksteal $(ARGS)

test-machine-code: setup
	@test -f "$(TINYGRAD_SRC)/test/mockgpu/amd/emu.py" || { \
		echo "TINYGRAD_SRC must name a checkout of tinygrad at commit a9069c17"; exit 1; }
	@command -v clang >/dev/null || { echo "the emulator needs clang on PATH"; exit 1; }
	TINYGRAD_SRC="$(TINYGRAD_SRC)" $(RUN) pytest -n $(JOBS) --dist worksteal -m machine_code $(ARGS)

test-vllm:
	@PYTHON=$(PYTHON) tests/real_vllm/run "$(VLLM_ENV)"

lint: $(VENV)/.installed
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

setup: $(VENV)/.installed
	@$(FIND_LINKER) || { $(call step,Installing lld-19 with apt,\
		$(call apt_install,lld-19) || { echo "$(NO_LINKER)"; false; }); $(FIND_LINKER); }

$(VENV)/.installed: pyproject.toml
	@$(PIP) --version >/dev/null 2>&1 || { $(call step,Creating $(VENV),$(NEW_VENV)); }
	@$(PIP) show -q torch 2>/dev/null || { $(call step,Installing $(TORCH),$(PIP) install '$(TORCH)'); }
	@$(call step,Installing memhammer and its dependencies,$(PIP) install -e '.[dev]')
	@touch $@
