PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FL_DP := $(BIN)/python -m fl_dp
PIP_INSTALL = $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# pip would compile the libraries on one core. A few of their files never compile, and are not used.
COMPILE = $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib || true
READY := $(VENV)/.ready
WITH_EXTRAS := $(VENV)/.extras
# One worker for each core; ARGS="-n 0" runs the tests in one process. A worker needs over 1 GB.
PYTEST := -m pytest -n logical --maxprocesses 8 --dist worksteal

.DEFAULT_GOAL := help
.PHONY: help install install-all sweep ui test test-quick test-lowest test-gpu lint papers bench bench-sweeps bench-sites bench-peers wheel-check lock

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-13s %s\n", $$1, $$2}' Makefile

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) .
	$(COMPILE)
	touch $@

$(WITH_EXTRAS): $(READY)
	$(PIP_INSTALL) '.[dev]'
	$(COMPILE)
	touch $@

# Numba notices a change only in a kernel's own file, and kernels inline code from other files.
KERNELS := $(VENV)/.kernels
$(KERNELS): $(READY) $(wildcard fl_dp/engines/cpu/*.py) fl_dp/engines/lane.py fl_dp/models/losses.py
	rm -f fl_dp/engines/cpu/__pycache__/*.nb[ic]
	touch $@

install: $(KERNELS) ## Create .venv with the tested versions; the other commands do so when needed

install-all: install $(WITH_EXTRAS) ## Add every extra, and the tools of the tests

sweep: install ## Train on Census at epsilon = 1, 10 and 100; ARGS="..." adds settings
	$(FL_DP) -m epsilon=1,10,100 $(ARGS)

ui: install ## Open MLflow's UI on this store
	$(FL_DP) ui

# Without bytecode, each of the many processes that the tests start would compile fl_dp again.
test test-quick test-lowest: export PYTHONDONTWRITEBYTECODE :=

test: install-all ## Run the tests; FL_DP_DATA=DIR adds those on the public datasets
	$(BIN)/python $(PYTEST) $(ARGS)

test-quick: install-all ## Run the tests that are not marked slow
	$(BIN)/python $(PYTEST) -m 'not slow' $(ARGS)

test-lowest: ## Run the quick tests with the lowest versions that pyproject.toml allows
	$(PYTHON) -m venv $(VENV)/lowest
	$(PYTHON) scripts/lowest.py > $(VENV)/lowest/constraints.txt
	$(VENV)/lowest/bin/python -m pip install --quiet --constraint $(VENV)/lowest/constraints.txt --editable '.[dev]'
	NUMBA_CACHE_DIR=$(abspath $(VENV))/lowest/numba $(VENV)/lowest/bin/python $(PYTEST) -m 'not slow' $(ARGS)

test-gpu: install-all ## On a GPU: its tests, the check, the main sweep and the benchmark
	PYTHON=$(abspath $(BIN))/python scripts/gpu.sh $(ARGS)

lint: install-all ## Run ruff, mypy and the check of the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Exit status 3 means that the dataset cannot be had; the message says how to supply it.
second_paper = $(FL_DP) -m experiment=pustozerova2023 dataset=$(1) $(if $(2),"dataset.path=$(2)") $(ARGS)

papers: install ## Run and report both papers; LOAN=FILE and PURCHASE=FILE replace the downloads
	$(FL_DP) -m experiment=amiri2022,amiri2022_ablation $(ARGS)
	$(FL_DP) report amiri2022
	@$(call second_paper,loan,$(LOAN)); loan=$$?; \
	$(call second_paper,purchase,$(PURCHASE)); purchase=$$?; \
	case $$loan$$purchase in \
	  33) echo "The second paper was not run: neither of its datasets could be had." ;; \
	  00|03|30) $(FL_DP) report pustozerova2023 ;; \
	  *) exit 1 ;; \
	esac

bench: install-all ## Time the engine against Opacus, on a GPU if there is one
	$(BIN)/python -m benchmarks.engine $(ARGS)

bench-sweeps: install ## Time every command, and its call in Python; FL_DP_OTHER=CHECKOUT compares
	$(BIN)/python -m benchmarks.commands $(ARGS)

bench-sites: install-all ## Time a round on 4 and on 16 real sites, and a bare Flower app if it is installed
	$(BIN)/python -m benchmarks.real_sites $(ARGS)

# The peers' pins would change the tested versions, and clash with each other. So each of their
# extras gets an environment on top of this one.
$(VENV)/%/.installed: $(WITH_EXTRAS)
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c "import site; print('import site; site.addsitedir(%r)' % site.getsitepackages()[0])" \
	  > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/fl_dp.pth"
	$(@D)/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@

bench-peers: $(VENV)/peers-jax/.installed $(VENV)/peers/.installed ## Time steps beside JAX Privacy, and whole studies beside Flower and pfl-research
	$(VENV)/peers-jax/bin/python -m benchmarks.engine cpu
	$(VENV)/peers/bin/python -m benchmarks.peers $(ARGS)

wheel-check: install ## Install the wheel apart from this checkout, and run it in an empty folder
	$(BIN)/python scripts/check_wheel.py

lock: ## Record the installed versions as the tested ones
	$(BIN)/python -m pip freeze --exclude-editable --exclude triton | sed 's/+cpu$$//' > constraints.txt
