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
TESTS=OFF make build

install -Ds build/tessera "$prefix/bin/tessera"
install -Dm 644 LICENSE "$prefix/LICENSE"
mkdir "$prefix/lib"
binaries=(build/tessera)
if [[ $BACKEND == hip ]]; then
  source scripts/rocm.sh
  use_rocm
  # HIP opens its code object manager at run time, and libdrm its list of cards' names.
  binaries+=("$ROCM_PATH"/lib/libamd_comgr.so.?)
  cp -L "${binaries[@]:1}" "$prefix/lib"
  for names in {/usr,/opt/amdgpu}/share/libdrm/amdgpu.ids; do
    [[ ! -f $names ]] || cp -L --parents "$names" "$root"
  done
fi

# Where two binaries find different copies of a library, tessera's wins.
ldd "${binaries[@]}" | awk '$2 == "=>" && !seen[$1]++ { print $3 }' |
  grep -vE '/lib(c|m|dl|rt|pthread|resolv|util)\.so' | xargs cp -L -t "$prefix/lib"
strip --strip-unneeded "$prefix"/lib/{libstdc++,libgcc_s}.so.*
patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$prefix/bin/tessera"
