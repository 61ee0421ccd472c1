# `make demo` and `make test` set everything up first: a virtual environment, and a linker.
PYTHON ?= python3
VENV ?= .venv
# To run on an AMD card, name a ROCm build here, or install one into the environment.
TORCH ?= torch==2.13.0
JOBS ?= 2

RUN := $(VENV)/bin/python -m
APT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq
FIND_LINKER := $(VENV)/bin/python -c \
	'from memhammer.backend.linker import find_linker; find_linker()'

.PHONY: demo test test-machine-code lint setup

demo: setup
	$(RUN) memhammer demo

test: setup
	$(RUN) pytest -n $(JOBS) --dist worksteal $(ARGS)

test-machine-code: setup
	@test -f "$(TINYGRAD_SRC)/test/mockgpu/amd/emu.py" || { \
		echo "TINYGRAD_SRC must name a checkout of tinygrad at commit a9069c17"; exit 1; }
	@command -v clang >/dev/null || { echo "the emulator needs clang on PATH"; exit 1; }
	TINYGRAD_SRC="$(TINYGRAD_SRC)" $(RUN) pytest -n $(JOBS) --dist worksteal -m machine_code $(ARGS)

lint: $(VENV)/.installed
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

setup: $(VENV)/.installed
	@$(FIND_LINKER) 2>/dev/null || { \
		echo "AMD code needs ld.lld 16 or newer: installing lld-19"; \
		$(APT) update; $(APT) install -y lld-19 && $(FIND_LINKER); }

$(VENV)/.installed: pyproject.toml
	$(RUN) pip --version >/dev/null 2>&1 || $(PYTHON) -m venv $(VENV) || { \
		$(APT) update; $(APT) install -y python3-venv && $(PYTHON) -m venv $(VENV); }
	$(RUN) pip show -q torch 2>/dev/null || $(RUN) pip install -q '$(TORCH)'
	$(RUN) pip install -q -e '.[dev]'
	touch $@
