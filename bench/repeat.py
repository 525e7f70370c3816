"""Send one long greedy request three times to a new server: is it as fast cold, and the same?

usage: python -m bench.repeat MODEL [-- FLAGS OF tessera serve]
"""

from __future__ import annotations

import argparse
import hashlib
import json
import random
import shlex
import sys
import tempfile
import time
from pathlib import Path

if not __package__:  # Run as a plain script.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.serving import ServerError, free_port, request, serving


def run_once(port: int, prompt: list[int], tokens: int) -> tuple[float, str]:
    """The seconds that it took, and the SHA-256 of its text and logprobs."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 5}
    start = time.perf_counter()
    status, reply = request(
        port, "/v1/completions", body | {"ignore_eos": True, "cache_prompt": False}, timeout=600
    )
    seconds = time.perf_counter() - start
    if status != 200:
        raise ServerError(f"HTTP {status}: {reply!r}")
    return seconds, hashlib.sha256(json.dumps(json.loads(reply)["choices"]).encode()).hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*", help="for tessera serve, after --")
    parser.add_argument("--tessera", default="build/tessera", help="default: %(default)s")
    parser.add_argument("--prompt", type=int, default=3960, help="its tokens; default: 3960")
    parser.add_argument("--tokens", type=int, default=16, help="in the reply; default: 16")
    args = parser.parse_intermixed_args()

    prompt = random.Random(1).choices(range(100, 500), k=args.prompt)
    command = shlex.join([args.tessera, "serve", "-m", "{model}", "--port", "{port}", *args.flags])
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(command, args.model, port, Path(folder) / "server.log", timeout=600),
    ):
        runs = [run_once(port, prompt, args.tokens) for _ in range(3)]
    for seconds, digest in runs:
        print(f"{1000 * seconds:9.1f} ms  {digest}")
    return 0 if len({digest for _, digest in runs}) == 1 else 1


if __name__ == "__main__":
    raise SystemExit(main())
