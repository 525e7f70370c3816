#!/usr/bin/env bash
# Runs the C++ tests under the sanitizers, after `make test` has built $BUILD.
set -euo pipefail
cd "$(dirname "$0")/.."

# sanitized FOLDER SANITIZERS TARGET CTEST_PATTERN
sanitized() {
  BUILD=$BUILD/$1 BACKEND=cpu CUDA_ARCHS='' HIP_ARCHS='' \
    CXXFLAGS="-g1 -fsanitize=$2 -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS" \
    WERROR=OFF scripts/build.sh "$3"
  ctest --test-dir "$BUILD/$1" --output-on-failure --no-tests=error -R "$4"
}

sanitized asan address,undefined all .
sanitized tsan thread test_scheduler '^scheduler$'

if [[ $("$BUILD/tessera" devices --json) == *'"cuda:'* ]]; then
  for tool in memcheck racecheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 "$BUILD/tests/test_kernels" -ts=quick
  done
else
  echo "Skipped compute-sanitizer: it needs a CUDA build and a GPU."
fi
