"""How fast a restarted server gets a long prompt back from --cache-dir, beside the disk's own rate.

python -m bench.disk_cache build/tessera --folder /a/folder/on/the/disk
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.scenarios import generate, random_tokens
from bench.serving import free_port, request, serving
from bench.synth import build_model, write_gguf

READERS = 16


def uncache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_rate(files: list[Path]) -> float:
    """Bytes a second, when many threads read the files and do nothing with them."""

    def read(share: int) -> int:
        buffer, total = bytearray(4 << 20), 0
        for path in files[share::READERS]:
            with path.open("rb", buffering=0) as file:
                while count := file.readinto(buffer):
                    total += count
        return total

    uncache(files)
    start = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        total = sum(pool.map(read, range(READERS)))
    return total / (time.perf_counter() - start)


def metric(port: int, name: str) -> float:
    text = request(port, "/metrics", None, timeout=10)[1].decode()
    return float(re.findall(rf"^{name} (\S+)", text, re.MULTILINE)[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tessera", type=Path)
    parser.add_argument("--folder", type=Path, required=True, help="on the disk to measure")
    parser.add_argument("--preset", default="qwen3-8b-q4_k_m")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--scratch", default="/dev/shm", help="where the model is generated")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=args.scratch) as scratch,
        tempfile.TemporaryDirectory(dir=args.folder) as cache,
    ):
        model, log, port = Path(scratch, "model.gguf"), Path(scratch, "log"), free_port()
        write_gguf(build_model(args.preset), 1, model)
        command = (
            f"{shlex.quote(str(args.tessera))} serve -m {{model}} --port {{port}} -np 1 "
            f"-c {args.tokens + 1024} --spec-type none --cache-dir {shlex.quote(cache)}"
        )
        prompt = random_tokens(args.tokens)
        with serving(command, model, port, log, timeout=180) as server:
            computed = generate(port, prompt, 1).first_token_s
            server.terminate()
            server.wait()  # It finishes its writes first.
        files = sorted(Path(cache).iterdir())
        before = plain_rate(files)
        with serving(command, model, port, log, timeout=180):
            uncache(files)
            reply = generate(port, prompt, 1)
            size = metric(port, "tessera_cache_disk_read_bytes_total")
        disk = max(before, plain_rate(files))
    rate = size / reply.first_token_s
    print(f"Computing {args.tokens} tokens took {computed:.2f} s.")
    print(f"Restoring {reply.cached_tokens} took {reply.first_token_s:.2f} s to the first token:")
    print(f"{size / 1e9:.2f} GB at {rate / 1e9:.2f} GB/s, {rate / disk:.0%} of the disk's rate.")


if __name__ == "__main__":
    main()
