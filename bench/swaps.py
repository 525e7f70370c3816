"""The time to the first token after a swap between two models, and memory over many swaps.

    python -m bench.swaps build/tessera --swaps 20

The server has --models-max 1, and each request is for the model that is not loaded. A model's first
load reads its file, and its first sleep allocates host memory, so the first three swaps are shown
apart. Each reply must equal the model's first, and find its prompt in the cache.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.serving import free_port, request, serving
from bench.soak import resident_mib
from bench.synth import PRESETS, build_model, write_gguf

FLOOR_SECONDS, GOAL_SECONDS = 1.5, 0.6
MOST_GROWTH_MIB = 64
PROMPT = [3 + index % 200 for index in range(400)]
FIRST_REQUESTS = ("first load", "first load, first sleep", "wake, first sleep", "wake")


def vram_mib() -> float:
    """Of all NVIDIA cards, or 0 without any."""
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(float, subprocess.run(query, capture_output=True).stdout.split()))


def model_file(model: str, folder: Path) -> Path:
    if model not in PRESETS:
        return Path(model).resolve()
    path = folder / f"{model}.gguf"
    write_gguf(build_model(model), 1, path)
    return path


def first_token(port: int, model: int) -> tuple[float, dict[str, Any]]:
    body = {"model": str(model), "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 5}
    start = time.perf_counter()
    status, reply = request(port, "/v1/completions", body, timeout=300)
    if status != 200:
        sys.exit(f"a request failed: {reply.decode()}")
    return time.perf_counter() - start, json.loads(reply)


def measure(port: int, pid: int, names: list[str], swaps: int) -> bool:
    choices: dict[int, object] = {}
    for index, kind in enumerate(FIRST_REQUESTS):
        seconds, reply = first_token(port, index % 2)
        choices.setdefault(index % 2, reply["choices"])
        print(f"{names[index % 2]}, {kind}: {seconds:.2f} s", flush=True)
    before = resident_mib(pid), vram_mib()
    times: list[list[float]] = [[], []]
    faults = 0
    for index in range(swaps + swaps % 2):
        seconds, reply = first_token(port, index % 2)
        times[index % 2].append(seconds)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        faults += reply["choices"] != choices[index % 2] or cached == 0
    after = resident_mib(pid), vram_mib()

    for name, own in zip(names, times, strict=True):
        print(f"swap to {name}: median {statistics.median(own):.2f} s, worst {max(own):.2f} s")
    print(f"the floor is {FLOOR_SECONDS} s, and the goal {GOAL_SECONDS} s")
    for kind, old, new in zip(("RAM", "VRAM"), before, after, strict=True):
        print(f"{kind}: {old:.0f} MiB, and {new:.0f} MiB after {swaps} swaps")
    print(f"replies that changed, or missed the cache: {faults}")
    flat = all(new - old <= MOST_GROWTH_MIB for old, new in zip(before, after, strict=True))
    return flat and faults == 0 and max(map(max, times)) <= FLOOR_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of tessera")
    parser.add_argument(
        "--models",
        nargs=2,
        default=["qwen3-8b-q4_k_m", "qwen3.8-27b-q4_k_m"],
        help="presets or files",
    )
    parser.add_argument("--swaps", type=int, default=20)
    parser.add_argument("--flags", default="", help="more for the server, as in --flags='-c 8192'")
    parser.add_argument("--scratch", default="/dev/shm", help="where models are generated")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        paths = list(pool.map(lambda model: model_file(model, folder), args.models))
        presets, log, port = folder / "models.ini", folder / "log", free_port()
        presets.write_text("".join(f"[{i}]\nmodel = {path}\n" for i, path in enumerate(paths)))
        words = [args.program, "serve", "--models-preset", str(presets), "--models-max", "1"]
        command = f"{shlex.join(words)} --port {port} {args.flags}"
        try:
            with serving(command, presets, port, log, timeout=30) as server:
                passed = measure(port, server.pid, [path.stem for path in paths], args.swaps)
        finally:
            lines = re.findall(
                r".*(?:sleep|woke|unloaded|warning|error|tessera:).*", log.read_text()
            )
            print("The log's last swaps:", *lines[-8:], sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
