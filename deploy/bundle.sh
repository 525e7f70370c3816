#!/usr/bin/env bash
# usage: BACKEND=cpu|cuda|hip bundle.sh ROOT
#
# A build stage of the Dockerfile. It leaves tessera in ROOT/opt/tessera, with every library that it
# needs but the C library.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$1
prefix=$root/opt/tessera

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
  ca-certificates cmake g++ make ninja-build patchelf
TESTS=OFF make install PREFIX="$prefix"
[[ $BACKEND == hip ]] || exit 0

# An installed tessera uses the machine's ROCm, and the image has none. HIP opens its code object
# manager at run time, and libdrm its list of cards' names.
source scripts/rocm.sh
use_rocm
libraries=$prefix/lib/tessera
manager=("$ROCM_PATH"/lib/libamd_comgr.so.?)
cp -L "${manager[@]}" "$libraries"
for names in {/usr,/opt/amdgpu}/share/libdrm/amdgpu.ids; do
  [[ ! -f $names ]] || cp -L --parents "$names" "$root"
done
ldd build/tessera "${manager[@]}" | awk '$2 == "=>" && !seen[$1]++ { print $3 }' |
  grep -vE '/lib(c|m|dl|rt|pthread|resolv|util)\.so' | while read -r library; do
  [[ -e $libraries/${library##*/} ]] || cp -L "$library" "$libraries"
done
# Unlike a run path, this one also serves the libraries' own needs.
patchelf --force-rpath --set-rpath '$ORIGIN/../lib/tessera' "$prefix/bin/tessera"
