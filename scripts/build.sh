#!/usr/bin/env bash
# usage: [SANITIZERS=LIST] build.sh [TARGET...]
#
# Configures $BUILD from the Makefile's variables, then builds the targets, if there are any.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/cuda.sh
source scripts/rocm.sh

detect_backend() {
  has_nvidia_gpu && echo cuda && return
  if nvidia-smi --list-gpus &>/dev/null; then
    echo "The NVIDIA GPU is passed over: tessera needs compute capability 8.0 (RTX 30) or later." >&2
  fi
  if [[ -e /dev/kfd ]]; then
    installed_rocm >/dev/null && echo hip && return
    echo "There is an AMD GPU, but no ROCm. Install ROCm 6.4 or later to use it." >&2
  fi
  echo cpu
}

backend=${BACKEND:-$(detect_backend)}
if [[ $backend != cpu && ! -f cmake/$backend.cmake ]]; then
  echo "There is no back end named '$backend'." >&2
  exit 2
fi
deps=$(realpath -e "${DEPS:-.deps}")
options=(
  -DTESSERA_BACKEND="$backend"
  -DTESSERA_WERROR="${WERROR:-OFF}"
  -DCMAKE_PREFIX_PATH="$deps"
  -DCMAKE_EXE_LINKER_FLAGS="${LDFLAGS:-}"
)
[[ -z ${CUDA_ARCHS:-} ]] || options+=(-DCMAKE_CUDA_ARCHITECTURES="${CUDA_ARCHS//[, ]/;}")
[[ -z ${HIP_ARCHS:-} ]] || options+=(-DCMAKE_HIP_ARCHITECTURES="${HIP_ARCHS//[, ]/;}")
[[ $backend != cuda || -z ${TEST_KERNELS:-} ]] || options+=(-DTESSERA_TEST_KERNELS="$TEST_KERNELS")
if [[ $backend == cuda ]] && nvcc=$(installed_nvcc); then export CUDACXX=$nvcc; fi
[[ $backend != hip ]] || use_rocm
[[ -z ${TESTS:-} ]] || options+=(-DTESSERA_TESTS="$TESTS")
if [[ -n ${SANITIZERS:-} ]]; then
  # GCC takes twice as long over them, and has no fuzzer. A clang from conda may lack their runtimes.
  clang=$(PATH=/usr/bin:$PATH command -v clang++-19)
  options+=(-DTESSERA_SANITIZE="$SANITIZERS" -DCMAKE_CXX_COMPILER="$clang")
fi
if [[ ! -f $BUILD/CMakeCache.txt ]] && command -v ninja >/dev/null; then options+=(-G Ninja); fi
if command -v ccache >/dev/null; then
  export CMAKE_{CXX,CUDA,HIP}_COMPILER_LAUNCHER=ccache
fi

cmake -S . -B "$BUILD" --log-level=WARNING "${options[@]}"
(($# == 0)) || cmake --build "$BUILD" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "$@"
