#!/usr/bin/env bash
# usage: check-full.sh PYTHON
#
# The page, the soak, linearity and the sanitizers of `make check-full`, after `make test` has built $BUILD.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1

scripts/setup.sh browser || true  # Without it, these tests say that they are skipped.
"$python" -m pytest --tessera="$BUILD/tessera" tests/server/page/test_page.py
# With as many of glibc's arenas as 16 cores would have.
MALLOC_ARENA_MAX=128 "$python" -m bench.soak --tessera "$BUILD/tessera" -- --device cpu
TEST_KERNELS=ON scripts/build.sh linearity
"$BUILD/tests/linearity"

TEST_KERNELS=ON scripts/ctest.sh address,undefined

(
  export BACKEND=cpu CUDA_ARCHS='' HIP_ARCHS='' TSAN_OPTIONS=halt_on_error=1
  scripts/ctest.sh thread scheduler server
  BUILD=$BUILD/thread SANITIZERS=thread scripts/build.sh tessera
  "$python" -m pytest --tessera="$BUILD/thread/tessera" -k tiny-llama \
    tests/acceptance/test_{concurrency,service}.py
)

if [[ $("$BUILD/tessera" devices --json) == *'"cuda:'* ]]; then
  for tool in memcheck racecheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 "$BUILD/tests/test_kernels" -ts=quick
  done
else
  echo "Skipped compute-sanitizer: it needs a CUDA build and a GPU."
fi
