# shellcheck shell=bash
# Where ROCm is. Other scripts source this, from the repository's root.

SMALL_ROCM=.tools/rocm # What setup.sh installs where there is none.

# Prints the folder of the machine's own ROCm, or fails.
installed_rocm() {
  local folder
  for folder in "${ROCM_PATH:-}" "$(hipconfig --rocmpath 2>/dev/null)" /opt/rocm; do
    [[ -n $folder && -f $folder/include/hip/hip_runtime.h ]] && echo "$folder" && return
  done
}

# Exports what CMake needs to find HIP's compiler.
use_rocm() {
  if ROCM_PATH=$(installed_rocm); then
    [[ ! -x $ROCM_PATH/llvm/bin/clang++ ]] || export HIPCXX=${HIPCXX:-$ROCM_PATH/llvm/bin/clang++}
  elif [[ -d $SMALL_ROCM ]]; then
    ROCM_PATH=$PWD/$SMALL_ROCM
    export HIPCXX=/usr/bin/clang++-19
    export HIPFLAGS="--rocm-path=$ROCM_PATH -L$ROCM_PATH/lib -Qunused-arguments ${HIPFLAGS:-}"
  else
    echo "There is no ROCm. Install it, or set ROCM_PATH to its folder." >&2
    return 1
  fi
  export ROCM_PATH
}
