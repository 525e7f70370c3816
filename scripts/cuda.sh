# shellcheck shell=bash
# Where the CUDA toolkit is. Other scripts source this, from the repository's root.

SMALL_CUDA=.tools/cuda # What setup.sh installs where there is none.

# Whether there is a card of compute capability 8.0 or later.
has_nvidia_gpu() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    grep -E '^([89]|[1-9][0-9])\.' >/dev/null
}

# Prints the major version of CUDA that the driver runs. It runs all minor versions of that.
driver_cuda() { nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA [A-Z ]*Version: *([0-9]+).*/\1/p'; }

# Prints the path of an nvcc of version 12.5 or later, or fails.
installed_nvcc() {
  local nvcc
  [[ -z ${CUDACXX:-} ]] || { echo "$CUDACXX" && return; }
  for nvcc in nvcc {"${CUDA_PATH:-/usr/local/cuda}","$PWD/$SMALL_CUDA"}/bin/nvcc; do
    [[ $("$nvcc" --version 2>/dev/null) =~ release\ ([0-9]+)\.([0-9]+) ]] &&
      ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 1205)) && command -v "$nvcc" && return
  done
}
