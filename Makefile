PYTHON_VERSION := $(strip $(shell cat .python-version))
# Interpreters to try, in order; `make PYTHON=/path/to/python` names one.
PYTHON_CANDIDATES = $(or $(PYTHON),python$(PYTHON_VERSION) python3 \
	"$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)" "$$(pyenv prefix $(PYTHON_VERSION) 2>/dev/null)/bin/python")
VENV := .venv
BIN := $(VENV)/bin
VENV_PYTHON := $(BIN)/python$(PYTHON_VERSION)
NIIMATH := $(VENV)/niimath/niimath/bin
SEAWEED := $(VENV)/seaweedfs/bin
KERNELS_BUILT := poolcli/kernels/cpu/jit/prebuilt/.gitignore
# Whichever install this call of make needs anyway.
INSTALLED := $(VENV)/.$(if $(filter peers bench,$(MAKECMDGOALS)),peers,test)
# The tests start many processes, and without bytecode each would compile its imports again.
test pytest: export PYTHONDONTWRITEBYTECODE :=
test pytest: export PYTHONPYCACHEPREFIX := $(abspath $(VENV))/bytecode
peers bench: export PATH := $(abspath $(NIIMATH)):$(abspath $(SEAWEED)):$(PATH)

.PHONY: demo test pytest lint kernels peers bench clean

demo: $(VENV)/.base
	mkdir -p demo && echo '*' > demo/.gitignore
	$(BIN)/poolcli info sample_data/head.nii.gz
	$(BIN)/poolcli avg sample_data/head.nii.gz -o demo/half.nii.gz -k 2 --force
	$(BIN)/poolcli preview sample_data/head.nii.gz demo/half.nii.gz -o demo/compare.png --force
	@echo 'To put poolcli on your PATH: . $(BIN)/activate'

test: $(VENV)/.test kernels
	$(MAKE) --no-print-directory --jobs 2 lint pytest

# Many tests wait for a disk or another process, so there is one more worker than there are cores.
pytest: kernels
	$(BIN)/pytest -q -n $$(($$(getconf _NPROCESSORS_ONLN) + 1)) --maxprocesses 8 --dist loadgroup

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Compares results with other programs', and runs the S3 tests against a real server.
peers: $(VENV)/.peers kernels $(NIIMATH)/niimath $(SEAWEED)/weed
	POOLCLI_TEST_S3_SERVER=seaweedfs $(BIN)/pytest -q tests/peers tests/formats/test_s3.py

# niimath is a C program, so the binary in its wheel for an older Python runs here too.
$(NIIMATH)/niimath: | $(VENV_PYTHON)
	$(BIN)/pip install --quiet --no-deps --only-binary :all: --python-version 3.12 --target $(VENV)/niimath niimath

$(SEAWEED)/weed: | $(VENV_PYTHON)
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/seaweedfs --channel conda-forge seaweedfs

# make bench ROWS='memory "avg k=2"' runs some rows only.
bench: $(VENV)/.peers kernels $(NIIMATH)/niimath
	$(BIN)/python -m tests.benchmarks $(ROWS)

# Installing builds the package's kernels. This builds them again if their source has been edited since.
kernels: $(KERNELS_BUILT)
$(KERNELS_BUILT): $(wildcard poolcli/model/*.py poolcli/kernels/*.py poolcli/kernels/*/*.py poolcli/kernels/*/*/*.py) | $(INSTALLED)
	$(BIN)/python -m poolcli.kernels.cpu.jit.prebuild

# The target has the version in its name, so an environment of another version is replaced.
$(VENV_PYTHON):
	@for candidate in $(PYTHON_CANDIDATES); do \
		case "$$("$$candidate" --version 2>/dev/null)" in "Python $(PYTHON_VERSION)."*) \
			echo "$$candidate -m venv $(VENV)"; exec "$$candidate" -m venv --clear $(VENV);; \
		esac; \
	done; \
	echo 'Python $(PYTHON_VERSION) was not found. Run `uv python install $(PYTHON_VERSION)` or' \
		'`pyenv install $(PYTHON_VERSION)`, or give its path: make PYTHON=/path/to/python$(PYTHON_VERSION)' >&2; \
	exit 1

$(VENV)/.base: pyproject.toml | $(VENV_PYTHON)
	$(BIN)/pip install --quiet --editable '.[zarr,dicom,remote]'
	touch $@

$(VENV)/.test $(VENV)/.peers: $(VENV)/.%: pyproject.toml | $(VENV_PYTHON)
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@

clean:
	rm -rf $(VENV) demo sample_data/derived poolcli/kernels/cpu/jit/prebuilt
