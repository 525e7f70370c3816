#!/usr/bin/env bash
# usage: setup.sh build|test|lint...
#
# Installs what those jobs need and the machine lacks. It needs no root, and installs only here:
#   .deps    the libraries of environment.yml, from conda-forge
#   .tools   missing programs, from conda-forge
#   .venv    Python packages
# If DEPS is set, it does nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -z ${DEPS:-} ]] || exit 0
PATH=$PWD/.tools/bin:$PATH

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

setup_build() {
  local missing=() libraries
  at_least 3.25 cmake --version || missing+=(cmake)
  have ninja || missing+=(ninja)
  [[ -n ${CXX:-} ]] || at_least 12 c++ -dumpversion || missing+=(gxx=13 binutils)
  ((${#missing[@]} == 0)) || conda_install .tools "${missing[@]}"

  cmp -s environment.yml .deps/environment.yml && return
  mapfile -t libraries < <(sed -n 's/^  - \([^ ]*\).*/\1/p' environment.yml)
  conda_install .deps "${libraries[@]}"
  cp environment.yml .deps/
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

setup_test() { pip_install tests/requirements.txt; }

setup_lint() {
  if ! have clang-format-19 || ! have clang-tidy-19; then
    conda_install .tools clang-tools=19 clang-19  # The latter has the built-in headers.
  fi
  pip_install scripts/lint-requirements.txt
}

for job in "$@"; do "setup_$job"; done
