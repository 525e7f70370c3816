#!/usr/bin/env bash
# Follows the README in a bare Debian root: `make serve`, `make test` and `make install` in a clone
# of HEAD. It then deletes the clone, and has the installed program download a model and serve it.
#
# Beside the README's packages, the root gets this machine's way to the network: its name servers,
# certificates, settings for pip and conda, and its micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
packages=ca-certificates,curl,git,make
model=HuggingFaceTB/SmolLM2-135M-Instruct
PATH=$PATH:$PWD/.tools/micromamba

if ((EUID != 0)) || ! hash mmdebstrap micromamba python3; then
  echo "Skipped the bare root: it needs root, mmdebstrap, micromamba and python3."
  exit
fi

work=$(mktemp -d)
root=$work/root
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"

make_root() {
  local mirror file
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  apt-config dump | grep -E '^Acquire::(Check-|https?::Proxy)' >"$work/apt.conf" || true
  mmdebstrap --quiet --variant=apt --include="$packages" --aptopt="$work/apt.conf" \
    trixie "$root" "$mirror"
  for file in /etc/{hosts,resolv.conf,pip.conf,conda,ssl/certs/ca-certificates.crt}; do
    [[ ! -e $file ]] || cp -rL --parents "$file" "$root"
  done
  cp -L "$(command -v micromamba)" "$root/usr/local/bin"
  git clone --quiet . "$root/src"
}

# inside: runs the script on standard input. Its processes and mounts end with it.
inside() {
  local certificates=/etc/ssl/certs/ca-certificates.crt
  cat >"$root/job"
  unshare --fork --pid --kill-child --mount-proc="$root/proc" chroot "$root" env -i HOME=/root \
    PATH=/usr/local/bin:/usr/bin PIP_CERT=$certificates MAMBA_SSL_VERIFY=$certificates \
    port="$(python3 -c 'from bench.serving import free_port; print(free_port())')" model="$model" \
    bash -euo pipefail /job
}

# chat_with COMMAND...: starts a server, which must answer a chat request.
chat_with() {
  TESSERA_PORT=$port "$@" &
  until curl -fs "http://127.0.0.1:$port/health"; do
    kill -0 $!
    sleep 2
  done
  curl -fsS "http://127.0.0.1:$port/v1/chat/completions" -H 'Content-Type: application/json' \
    -d '{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": true}' |
    grep -E '"completion_tokens": ?4\b'
}

make_root
{ declare -f chat_with && echo 'chat_with make -C /src serve'; } | inside
echo 'make -C /src test install' | inside
rm -rf "$root/src" "$root/root/.cache"
{ declare -f chat_with && echo 'chat_with ~/.local/bin/tessera serve -hf "$model"'; } | inside
echo "In a bare root, tessera was built, served, tested, installed and served without its clone."
