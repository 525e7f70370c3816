# A thin front to CMake, which also installs what is missing. See docs/internals/development.md.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Not `?=`: conda sets BUILD and PREFIX in the environment.
BUILD = build
PREFIX = $(HOME)/.local
FUZZ_SECONDS = 600
export MODEL BUILD BACKEND CUDA_ARCHS HIP_ARCHS DEPS WERROR
export PATH := $(CURDIR)/.tools/bin:$(PATH)
PYTHON ?= $(if $(DEPS),python3,.venv/bin/python)

.PHONY: build serve install package test lint format fuzz check-full
.NOTPARALLEL:

build:
	@scripts/setup.sh build
	@scripts/build.sh tessera

serve: build
	@exec scripts/serve.sh $(ARGS)

install: build
	cmake --install "$$BUILD" --strip --prefix "$(PREFIX:~/%=$(HOME)/%)"

package: build
	cpack --config "$$BUILD/CPackConfig.cmake" -B "$$BUILD"

test:
	@scripts/setup.sh build test $(if $(SANITIZE),sanitizers)
	@TEST_KERNELS=ON scripts/build.sh tessera print_drafts print_image
	@TEST_KERNELS=ON scripts/ctest.sh "$(SANITIZE)"
	$(PYTHON) -m pytest --tessera="$$BUILD/tessera" $(ARGS)

lint:
	@scripts/setup.sh build lint
	@scripts/lint.sh check $(PYTHON)

format:
	@scripts/setup.sh lint
	@scripts/lint.sh format $(PYTHON)

fuzz:
	@scripts/setup.sh build test sanitizers
	@BUILD="$$BUILD/fuzz" BACKEND=cpu CUDA_ARCHS= HIP_ARCHS= \
	  SANITIZERS=address,undefined,fuzzer-no-link scripts/build.sh fuzzers
	$(PYTHON) -m tests.fuzz.run "$$BUILD/fuzz/tests/fuzz" --seconds $(FUZZ_SECONDS) $(FUZZERS)

check-full: test
	@scripts/setup.sh sanitizers lm_eval
	@scripts/check-full.sh $(PYTHON)
	@$(MAKE) fuzz FUZZ_SECONDS=30
	$(PYTHON) -m tests.evaluation.compare_backends "$$BUILD/tessera"
	@scripts/check-arm.sh $(PYTHON)
	@scripts/check-image.sh $(PYTHON)
	@scripts/check-bare-root.sh
