#!/usr/bin/env bash
# usage: ctest.sh SANITIZERS [FOLDER...]
#
# Builds and runs the C++ tests of those folders, or of all. SANITIZERS may be empty; if it is not,
# the build has a folder of its own, such as $BUILD/address-undefined.
set -euo pipefail
cd "$(dirname "$0")/.."
export SANITIZERS=$1 BUILD=$BUILD${1:+/${1//,/-}}
shift
targets=("${@/#/test_}")
export ASAN_OPTIONS=protect_shadow_gap=0:${ASAN_OPTIONS:-}  # CUDA maps memory there.
export UBSAN_OPTIONS=print_stacktrace=1:${UBSAN_OPTIONS:-}

scripts/build.sh "${targets[@]:-test_programs}"
ctest --test-dir "$BUILD" --output-on-failure --no-tests=error -R "^($(IFS='|' && echo "${*:-.*}"))$"
