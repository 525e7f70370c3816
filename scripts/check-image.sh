#!/usr/bin/env bash
# usage: check-image.sh PYTHON
#
# Builds the Dockerfile's cpu target with buildah, then has it answer a chat request and stop on a
# signal. It needs no engine and no registry: the bases are made from this machine's Debian archive,
# certificates and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
PATH=$PATH:$PWD/.tools/micromamba

if ((EUID != 0)) || ! hash buildah mmdebstrap micromamba curl; then
  echo "Skipped the container image: it needs root, buildah, mmdebstrap, micromamba and curl."
  exit
fi

work=$(mktemp -d)
server=
trap '[[ -z $server ]] || kill "$server"; wait; rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --root "$work/images" --runroot "$work/run" --storage-driver vfs "$@"; }

make_bases() {
  local mirror container
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  apt-config dump | grep -E '^Acquire::(Check-|https?::Proxy)' >"$work/apt.conf" || true
  mmdebstrap --quiet --variant=apt --aptopt="$work/apt.conf" trixie "$work/base.tar" "$mirror"
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$work/base.tar" /
  buildah copy --quiet "$container" /usr/local/share/ca-certificates{,}
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin "$container"
  buildah commit --quiet --rm "$container" localhost/base
  container=$(buildah from scratch)
  buildah copy --quiet "$container" "$(realpath "$(command -v micromamba)")" /bin/micromamba
  buildah commit --quiet --rm "$container" localhost/micromamba
}

# config TEMPLATE: a part of the image's configuration, one item a line.
config() {
  buildah inspect --type image --format "{{range .Docker.Config.$1}}{{println .}}{{end}}" tessera
}

make_bases
buildah build --pull-never --format docker --target cpu --tag tessera \
  --build-arg BASE=localhost/base --build-arg MICROMAMBA=localhost/micromamba .
buildah images tessera

mkdir "$work/models"
"$python" bench/synth_gguf.py tiny-qwen3 "$work/models/tiny.gguf"
port=$("$python" -c 'from bench.serving import free_port; print(free_port())')
container=$(buildah from tessera)
# buildah would hide a folder that is mounted on the image's own volume.
run=(buildah run --volume "$work/models:/mnt" --env TESSERA_MODEL=/mnt/tiny.gguf
  --env TINI_SUBREAPER=1 --env TESSERA_HOST=127.0.0.1 --env TESSERA_PORT="$port" "$container" --)
(($("${run[@]}" id -u) != 0))
"${run[@]}" test -w /models

# buildah runs neither the entry point nor the health check by itself.
mapfile -t start < <({ config Entrypoint && config Cmd; } | grep .)
install -m 666 /dev/null "$work/models/pid"
"${run[@]}" sh -c 'echo $$ >/mnt/pid && exec "$@"' sh "${start[@]}" </dev/null &
job=$!
for _ in {1..60}; do
  sleep 1
  server=$(<"$work/models/pid")
  curl -fs "http://127.0.0.1:$port/health" >/dev/null && break
done
"${run[@]}" sh -c "$(config Healthcheck.Test | sed -n 2p)"

curl -fsS "http://127.0.0.1:$port/v1/chat/completions" -H 'Content-Type: application/json' \
  -d '{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": true}' |
  grep -E '"completion_tokens": ?4\b'

kill -TERM "$server"
server=
wait "$job"
echo "The cpu image answered a chat request, and stopped cleanly on SIGTERM."
