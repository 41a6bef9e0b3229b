# Each target first installs its dependencies into .venv.

PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
WITH_VENV_PATH = PATH="$(abspath $(BIN)):$$PATH"
UV_INSTALL = $(BIN)/uv pip install --quiet --python $(VENV) --constraints constraints.txt
UV_COMPILE = $(BIN)/uv pip compile --quiet --no-header --no-annotate
# One BLAS thread per process: more only compete for the cores.
PYTEST = OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -rsfE
JOBS ?= 2
BUILD_DIR ?= build

ENGINE ?= docker
# The Dockerfile's stage: default or all-engines.
TARGET ?= default
IMAGE ?= nsaad-bids$(if $(filter-out default,$(TARGET)),:$(TARGET))
BUILD ?= $(ENGINE) build
SIF ?= $(BUILD_DIR)/$(subst :,-,$(notdir $(IMAGE))).sif

.PHONY: demo ants torch test test-quick lint lint-python lint-javascript docs image sif \
	check-container check-apptainer check-slurm check-arm64 constraints descriptor

demo: $(VENV)/has-package
	$(BIN)/nsaad-demo demo

ants: $(VENV)/has-ants

torch: $(VENV)/has-torch

# A file's tests share fixtures, so they run on one worker. In directory order the short unit tests come
# last, so the workers finish together.
test: $(VENV)/has-test
	$(PYTEST) -n $(JOBS) --dist loadfile --no-loadscope-reorder

test-quick: $(VENV)/has-test
	$(PYTEST) tests/unit

lint: lint-python lint-javascript $(VENV)/has-dev
	$(BIN)/hadolint Dockerfile
	$(BIN)/shellcheck .ci/run cluster/*.sh container/*.sh container/nsaad-python scripts/*.sh

lint-python: $(VENV)/has-dev $(VENV)/has-test $(VENV)/has-torch
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-javascript:
	npm install --no-audit --no-fund --loglevel error
	npx eslint .

docs: $(VENV)/has-dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs $(BUILD_DIR)/docs

# Built from the last commit, so that the image contains exactly the revision in its label.
image:
	rm -rf $(BUILD_DIR)/source && mkdir -p $(BUILD_DIR)/source
	git archive HEAD | tar -x -C $(BUILD_DIR)/source
	$(BUILD) --target $(TARGET) --tag $(IMAGE) --build-arg REVISION=$$(git rev-parse HEAD) \
		--build-arg VERSION=$$(sed -n 's/^__version__ = "\(.*\)"/\1/p' $(BUILD_DIR)/source/nsaad_bids/version.py) \
		$(BUILD_DIR)/source

sif: image
	rm -f $(BUILD_DIR)/image.tar
	$(ENGINE) save --output $(BUILD_DIR)/image.tar $(IMAGE)
	apptainer build --force $(SIF_FLAGS) $(SIF) docker-archive:$(BUILD_DIR)/image.tar
	rm $(BUILD_DIR)/image.tar

CHECK_IMAGE = $(WITH_VENV_PATH) TARGET=$(TARGET) ENGINE='$(ENGINE)' RUN_FLAGS='$(RUN_FLAGS)' \
	scripts/check_container.sh

check-container: image $(VENV)/has-package
	rm -rf $(BUILD_DIR)/container
	$(CHECK_IMAGE) $(BUILD_DIR)/container $(IMAGE) "$(DATASET)"

check-apptainer: sif $(VENV)/has-package
	rm -rf $(BUILD_DIR)/apptainer
	$(CHECK_IMAGE) $(BUILD_DIR)/apptainer $(SIF) "$(DATASET)"

check-slurm: $(VENV)/has-package
	rm -rf $(BUILD_DIR)/slurm && mkdir -p $(BUILD_DIR)
	$(WITH_VENV_PATH) scripts/with_slurm.sh scripts/check_slurm.sh $(BUILD_DIR)/slurm

# The image has no compiler, so each pinned dependency needs a wheel for Debian 12's glibc. docopt is pure Python.
check-arm64: $(BIN)/uv
	$(UV_COMPILE) --python $(VENV) --python-platform aarch64-manylinux_2_36 --only-binary :all: --no-binary docopt \
		--constraints constraints.txt pyproject.toml >/dev/null

constraints: $(BIN)/uv
	$(UV_COMPILE) --upgrade --python $(VENV) --python-platform x86_64-manylinux_2_36 --all-extras --group training \
		--output-file constraints.txt pyproject.toml
	echo antspyx | $(UV_COMPILE) --upgrade --python-version 3.11 --python-platform x86_64-manylinux_2_36 \
		--output-file requirements-ants.txt -

descriptor: $(VENV)/has-package
	$(BIN)/python scripts/build_descriptor.py >boutiques.json

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Requires Python 3.15 or newer: make PYTHON=python3.15 ...")'
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt uv

# With pip and no pins, as a user installs it.
$(VENV)/has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --prefer-binary --editable .
	touch $@

$(VENV)/has-test $(VENV)/has-dev: $(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(UV_INSTALL) --editable '.[$*]'
	touch $@

# PyPI's torch is linked against CUDA even for CPU use. It runs on the CPU without these packages (1.3 GB).
$(VENV)/has-torch: pyproject.toml constraints.txt | $(BIN)/uv
	printf '%s\n' triton nvidia-cusolver nvidia-nvtx nvidia-cuda-cccl | $(UV_INSTALL) --group training --excludes -
	touch $@

# ANTsPy has no build past Python 3.13. uv finds such an interpreter, or downloads one.
$(VENV)/has-ants: requirements-ants.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --no-project --python '>=3.11,<3.14' $(VENV)/ants
	$(BIN)/uv pip install --quiet --python $(VENV)/ants --requirements $<
	touch $@
