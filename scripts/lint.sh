#!/usr/bin/env bash
# usage: lint.sh check|format PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:$PWD/.tools/tidy/bin
source scripts/cuda.sh
python=$2

# The files that match the patterns, committed or not, each followed by a NUL.
sources() {
  git ls-files -z --cached --others --exclude-standard "$@" | while IFS= read -rd '' file; do
    [[ ! -f $file ]] || printf '%s\0' "$file"
  done
}

clang_format() { sources '*.cpp' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format-19 "$@"; }

clang_tidy() {
  local backend=cuda patterns=('*.cpp' ':!kernels/*/hip/*')
  if [[ ${BACKEND:-} == hip ]]; then
    backend=hip patterns=('*.cpp' ':!kernels/*/cuda/*')
  elif ! installed_nvcc >/dev/null; then
    echo "There is no nvcc, so clang-tidy skips the GPU back end." >&2
    backend=cpu patterns+=(':!kernels/*/gpu/*' ':!kernels/*/cuda/*' ':!tests/kernels/gpu')
  fi
  BUILD=$BUILD/lint BACKEND=$backend WERROR=OFF scripts/build.sh
  sources "${patterns[@]}" | xargs -0 -n 1 -P "$(nproc)" \
    clang-tidy-22 --quiet -p "$BUILD/lint" --extra-arg=-fno-caret-diagnostics
}

if [[ $1 == format ]]; then
  clang_format -i
  "$python" -m ruff check --select I --fix
  "$python" -m ruff format
else
  clang_format --dry-run --Werror
  "$python" -m ruff format --check
  "$python" -m ruff check
  "$python" -m mypy
  "$python" scripts/check_includes.py
  actionlint
  clang_tidy
  echo "Lint passed."
fi
