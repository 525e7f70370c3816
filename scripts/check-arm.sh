#!/usr/bin/env bash
# usage: check-arm.sh PYTHON
#
# Cross-compiles the CPU build for 64-bit Arm, and runs the goldens on it under qemu.
set -euo pipefail
cd "$(dirname "$0")/.."
build=${BUILD:-build}/arm

scripts/setup.sh arm
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DTESSERA_TESTS=OFF -DTESSERA_WERROR=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_PREFIX_PATH="$PWD/.tools/arm"
cmake --build "$build" --target tessera

# Without and with the dot product instructions. A DGX Spark has them.
for cpu in cortex-a72 neoverse-n1; do
  "$1" tests/goldens/check_goldens.py --kernels cpu-simd --timeout 600 --server \
    "qemu-aarch64 -cpu $cpu -L /usr/aarch64-linux-gnu $build/tessera serve -m {model} --port {port}"
done
