"""Print a hash of each tiny model's logprobs, on each device and kernel set.

A change that should alter no result, such as a refactoring, leaves this output as it was.

usage: python -m bench.logit_hashes [--tessera PATH] [--kernels NAME,...] [PRESET...]
"""

from __future__ import annotations

import argparse
import hashlib
import json
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

if not __package__:  # Run as a plain script.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.serving import ServerError, free_port, request, serving
from bench.synth import PRESETS, build_model, write_gguf


def hash_logprobs(port: int) -> str:
    """Over a scored prompt, and over greedy replies to a short and a chunked one."""
    digest = hashlib.sha256()
    for length, echo in ((300, True), (20, False), (700, False)):
        body = {
            "prompt": random.Random(length).choices(range(3, 250), k=length),
            "echo": echo,
            "max_tokens": 24,
            "temperature": 0,
            "logprobs": 20,
            "ignore_eos": True,
            "cache_prompt": False,
        }
        status, reply = request(port, "/v1/completions", body, timeout=600)
        if status != 200:
            raise ServerError(f"HTTP {status}: {reply!r}")
        scores = json.loads(reply)["choices"][0]["logprobs"]["top_logprobs"]
        digest.update(json.dumps(scores, sort_keys=True).encode())
    return digest.hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", metavar="PRESET", help="default: every tiny one")
    parser.add_argument("--tessera", default="build/tessera", help="default: %(default)s")
    parser.add_argument("--kernels", type=lambda names: names.split(","), help="default: all")
    args = parser.parse_args()

    devices = json.loads(subprocess.check_output([args.tessera, "devices", "--json"]))
    targets = [(device["name"], kernels) for device in devices for kernels in device["kernels"]]
    serve = f"{shlex.quote(args.tessera)} serve -m {{model}} --port {{port}} -c 1024 -ub 512 -t 2"
    with tempfile.TemporaryDirectory() as folder:
        model, log = Path(folder) / "model.gguf", Path(folder) / "server.log"
        for preset in args.presets or [name for name in PRESETS if name.startswith("tiny-")]:
            write_gguf(build_model(preset), 1, model)
            for device, kernels in targets:
                if args.kernels and kernels not in args.kernels:
                    continue
                port = free_port()
                with serving(
                    f"{serve} --device {device} --kernels {kernels}", model, port, log, 600
                ):
                    print(f"{preset:24} {device:7} {kernels:7} {hash_logprobs(port)}", flush=True)


if __name__ == "__main__":
    main()
