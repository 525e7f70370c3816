# A thin front to CMake, which also installs what is missing. See docs/development.md.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Not `?=`: conda's compilers set BUILD in the environment.
BUILD = build
export MODEL BUILD BACKEND CUDA_ARCHS HIP_ARCHS DEPS WERROR
export PATH := $(CURDIR)/.tools/bin:$(PATH)
PYTHON ?= $(if $(DEPS),python3,.venv/bin/python)

.PHONY: build serve test lint format check-full
.NOTPARALLEL:

build:
	@scripts/setup.sh build
	@scripts/build.sh tessera

serve: build
	@exec scripts/serve.sh $(ARGS)

test:
	@scripts/setup.sh build test
	@TEST_KERNELS=ON scripts/build.sh all
	ctest --test-dir "$$BUILD" --output-on-failure --no-tests=error
	$(PYTHON) -m pytest --tessera="$$BUILD/tessera" $(ARGS)

lint:
	@scripts/setup.sh build lint
	@scripts/lint.sh check $(PYTHON)

format:
	@scripts/setup.sh lint
	@scripts/lint.sh format $(PYTHON)

check-full: test
	@scripts/check-full.sh
	@scripts/setup.sh lm_eval
	$(PYTHON) -m tests.evaluation.compare_backends "$$BUILD/tessera"
	@scripts/check-image.sh $(PYTHON)
