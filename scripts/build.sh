#!/usr/bin/env bash
# usage: build.sh [TARGET...]
#
# Configures $BUILD from the Makefile's variables, then builds the targets, if there are any.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:${CUDA_PATH:-/usr/local/cuda}/bin

detect_backend() {
  if ! nvidia-smi --list-gpus &>/dev/null; then
    echo cpu
  elif command -v "${CUDACXX:-nvcc}" >/dev/null; then
    echo cuda
  else
    echo "There is an NVIDIA GPU but no nvcc, so this build is for the CPU." \
      "Install the CUDA toolkit to use the GPU." >&2
    echo cpu
  fi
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
  # The prefix's libraries need its libstdc++, which may be newer than the compiler's.
  -DCMAKE_EXE_LINKER_FLAGS="-L\"$deps/lib\" -Wl,-rpath,\"$deps/lib\" ${LDFLAGS:-}"
)
[[ -z ${CUDA_ARCHS:-} ]] || options+=(-DCMAKE_CUDA_ARCHITECTURES="${CUDA_ARCHS//[, ]/;}")
if [[ ! -f $BUILD/CMakeCache.txt ]] && command -v ninja >/dev/null; then options+=(-G Ninja); fi
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
fi

cmake -S . -B "$BUILD" --log-level=WARNING "${options[@]}"
(($# == 0)) || cmake --build "$BUILD" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "$@"
