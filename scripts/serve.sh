#!/usr/bin/env bash
# usage: serve.sh [FLAG...]
#
# Serves $MODEL, which is a path if it exists or looks like one, and otherwise a name on the hub.
set -euo pipefail

model=${MODEL/#\~\//$HOME/}
if [[ -e $model || $model == [./]* || $model == *.gguf ]]; then flag=-m; else flag=-hf; fi
exec "$BUILD/tessera" serve "$flag" "$model" "$@"
