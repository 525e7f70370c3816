#!/usr/bin/env bash
# usage: setup.sh build|test|lint|sanitizers|browser|arm|lm_eval...
#
# Installs what those jobs need and the machine lacks. It installs only here:
#   .deps    the libraries of environment.yml, from conda-forge
#   .tools   missing programs, from conda-forge
#   .venv    Python packages
# Only sanitizers, BACKEND=hip without ROCm, browser and arm may need root, for Debian's packages.
# If DEPS is set, it does nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -z ${DEPS:-} ]] || exit 0
PATH=$PWD/.tools/bin:$PATH
source scripts/cuda.sh
source scripts/rocm.sh

have() { command -v "$1" >/dev/null; }

# at_least VERSION COMMAND...: whether the command runs and prints that version or a later one.
at_least() {
  local found
  found=$("${@:2}" 2>/dev/null | grep -oE '[0-9]+(\.[0-9]+)*' | sed -n 1p) || return
  printf '%s\n' "$1" "$found" | sort --version-sort --check=quiet
}

# Prints the path of a conda client, downloading micromamba if there is none.
conda_client() {
  command -v micromamba || command -v mamba || command -v conda || {
    local file=$PWD/.tools/micromamba/micromamba platform url
    platform=linux-$(uname -m | sed s/x86_64/64/)
    url=https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-$platform
    if [[ ! -x $file ]]; then
      mkdir -p "$(dirname "$file")"
      if have curl; then curl -fL -o "$file" "$url"; else wget -O "$file" "$url"; fi || {
        echo "Could not download micromamba. Install it, mamba or conda, and try again." >&2
        return 1
      }
      chmod +x "$file"
    fi
    echo "$file"
  }
}

# conda_install FOLDER PACKAGE...
conda_install() {
  local client
  client=$(conda_client)
  echo "Installing into $1: ${*:2}"
  mkdir -p "$1/conda-meta"  # With its history file, this makes a folder an environment.
  touch "$1/conda-meta/history"
  "$client" install --yes --quiet --prefix "$PWD/$1" --override-channels -c conda-forge "${@:2}"
}

# HIP's headers are not in conda-forge, and Debian 12's are too old, so unpack Debian 13's.
# hip_headers FOLDER
hip_headers() (
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  [[ -n $mirror ]] || {
    echo "HIP's headers come from Debian's archive, which apt does not list. Install ROCm." >&2
    exit 1
  }
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  chmod 755 "$work"
  mkdir -p "$work/lists/partial"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" \
    >"$work/sources.list"
  apt=(apt-get -qq -oDir::Etc::SourceList="$work/sources.list" -oDir::Etc::SourceParts=-
    -oDir::State::Lists="$work/lists" -oDir::Cache="$work" -oAPT::Sandbox::User="$(id -un)")
  (cd "$work" && "${apt[@]}" update && "${apt[@]}" download libamdhip64-dev && dpkg -x ./*.deb .)
  cp -a "$work"/usr/{include,share} "$1"
)

# apt_install WHAT PACKAGE...
apt_install() {
  ! dpkg -s "${@:2}" &>/dev/null || return 0
  if ((EUID != 0)) || ! have apt-get; then
    echo "There is no $1. Install it or, on Debian: sudo apt-get install ${*:2}" >&2
    return 1
  fi
  apt-get update -qq
  apt-get install -qq --no-install-recommends "${@:2}" >/dev/null
}

# Enough of ROCm to compile and link.
setup_rocm() {
  apt_install ROCm clang-19 lld-19 clang-tools-19 llvm-19 libclang-rt-19-dev
  [[ ! -e $SMALL_ROCM/amdgcn ]] || return 0
  conda_install "$SMALL_ROCM" hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3
  hip_headers "$SMALL_ROCM"
  ln -s lib/amdgcn "$SMALL_ROCM/amdgcn"
}

# Enough of the CUDA toolkit to compile and link. The kernels are tested on a GPU with 13.0.
setup_cuda() {
  local version=13.0
  [[ $(driver_cuda) != 12 ]] || version=12.9
  conda_install "$SMALL_CUDA" "cuda-version=$version" cuda-nvcc-impl cuda-cudart-static
}

# conda leaves the packages' licences in its cache, and an installed tessera needs them.
# keep_licences FOLDER
keep_licences() {
  local package
  sed -n 's/^ *"extracted_package_dir": "\(.*\)".*/\1/p' "$1"/conda-meta/*.json |
    while read -r package; do
      [[ -d $package/info/licenses ]] || continue
      mkdir -p "$1/share/licenses"
      cp -rT "$package/info/licenses" "$1/share/licenses/${package##*/}"
    done
}

# The page's marked and CodeMirror. conda-forge has them only inside Jupyter's nbclassic.
setup_page() {
  local package=nbclassic=1.3.3 work=.deps/page-download target=.deps/share/page components
  [[ $(cat $target/package 2>/dev/null) != "$package" ]] || return 0
  conda_install $work --no-deps $package || return 0  # CMake warns, and the page does without.
  components=$(find $work -type d -path '*/nbclassic/static/components')
  rm -rf $target
  mkdir -p $target .deps/share/licenses/marked
  cp -r "$components"/{marked,codemirror} $target
  cp $target/marked/LICENSE.md .deps/share/licenses/marked
  echo $package >$target/package
  rm -rf $work
}

# conda-forge lacks some header-only libraries for Arm, and those for x86 serve as well.
# install_libraries FOLDER
install_libraries() {
  local compiled headers
  cmp -s environment.yml "$1/environment.yml" && return
  mapfile -t compiled < <(sed -n '/# Headers/d; s/^  - \([^ ]*\).*/\1/p' environment.yml)
  mapfile -t headers < <(sed -n 's/^  - \([^ ]*\) *# Headers.*/\1/p' environment.yml)
  conda_install "$1" "${compiled[@]}"
  CONDA_SUBDIR=linux-64 conda_install "$1/headers" --no-deps "${headers[@]}"
  keep_licences "$1"
  keep_licences "$1/headers"
  rm -r "$1/headers/conda-meta"
  cp -a --remove-destination "$1"/headers/* "$1"
  rm -r "$1/headers"
  cp environment.yml "$1"
}

setup_build() {
  local missing=() libraries
  at_least 3.25 cmake --version || missing+=(cmake)
  have ninja || missing+=(ninja)
  [[ -n ${CXX:-} ]] || at_least 12 c++ -dumpversion || missing+=(gxx=13 binutils)
  ((${#missing[@]} == 0)) || conda_install .tools "${missing[@]}"
  if [[ ${BACKEND:-} == cuda ]] || { [[ -z ${BACKEND:-} ]] && has_nvidia_gpu; }; then
    installed_nvcc >/dev/null || setup_cuda
  fi
  [[ ${BACKEND:-} != hip ]] || installed_rocm >/dev/null || setup_rocm
  setup_page
  install_libraries .deps
}

# pip_install REQUIREMENTS
pip_install() {
  local stamp=.venv/${1//\//-}
  cmp -s "$1" "$stamp" && return
  if [[ ! -x .venv/bin/pip ]]; then
    # Debian's python3 comes without ensurepip, which venv needs.
    python3 -c 'import ensurepip, tomllib' 2>/dev/null || conda_install .tools python=3.12 pip
    hash -r
    python3 -m venv --clear .venv
  fi
  echo "Installing into .venv: $1"
  .venv/bin/python -m pip install --quiet --disable-pip-version-check -r "$1"
  cp "$1" "$stamp"
}

setup_test() {
  pip_install tests/requirements.txt
  have kustomize || conda_install .tools kustomize
}

setup_browser() { have chromedriver || apt_install Chromium chromium chromium-driver; }

setup_sanitizers() {
  have clang++-19 && ! have dpkg || apt_install "clang 19" clang-19 llvm-19 libclang-rt-19-dev
}

setup_arm() {
  apt_install "Arm cross-compiler" g++-aarch64-linux-gnu qemu-user
  CONDA_SUBDIR=linux-aarch64 install_libraries .tools/arm
}

setup_lm_eval() { pip_install tests/evaluation/requirements.txt; }

setup_lint() {
  have clang-format-19 || conda_install .tools clang-format-19
  have actionlint || conda_install .tools actionlint
  # Unlike 19, it passes over the system's headers, which more than halves its time.
  # clang-22 has the built-in headers.
  [[ -x .tools/tidy/bin/clang-tidy ]] || conda_install .tools/tidy clang-tools=22.1 clang-22
  pip_install scripts/lint-requirements.txt
}

for job in "$@"; do "setup_$job"; done
