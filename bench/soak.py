"""Sends a server thousands of mixed requests on loopback, and checks that it stays sound.

    python -m bench.soak --requests 20000
    python -m bench.soak --seconds 30 -m model.gguf -- -c 2048 -np 16 --cache-ram 256

Flags after `--` go to `tessera serve`. Without -m, the model is a tiny random one. Both tiers of
the prompt cache are on, and the files of the disk tier are damaged as it runs.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import math
import random
import re
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.serving import ServerError, free_port, request, serving
from bench.soak_clients import PATIENCE, STALL_SECONDS, Clients, Unsound, expect
from bench.synth import build_model, write_gguf

SMALL_POOL = ["-c", "768", "-np", "8", "--timeout", str(STALL_SECONDS)]
SMALL_TIERS = ["--cache-ram", "1", "--cache-disk", "4"]  # For the tiny model.
ROUNDS = 10
WARMING_ROUNDS = 3


def metrics(port: int) -> dict[str, float]:
    text = request(port, "/metrics", None, PATIENCE)[1].decode()
    return {name: float(value) for name, value in re.findall(r"^(\w\S*) (\S+)$", text, re.M)}


def resident_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"^VmRSS:\s*(\d+)", status, re.M)[0]) / 1024


def open_files(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def await_rest(port: int, pid: int, most_files: int) -> None:
    """Until every page, slot and socket is back."""
    deadline = time.monotonic() + PATIENCE
    while True:
        now = metrics(port)
        held = {
            "pages": now["tessera_kv_pages_used"],
            "sequences": now["tessera_sequences_running"] + now["tessera_sequences_queued"],
            "sockets": max(0, open_files(pid) - most_files),
        }
        if not any(held.values()):
            return
        expect(time.monotonic() < deadline, f"an idle server still holds {held}")
        time.sleep(0.1)


def damage(file: Path, dice: random.Random) -> None:
    data = bytearray(file.read_bytes())
    fault = dice.choice(["remove", "cut", "flip", "swap"])
    if fault == "remove" or not data:
        file.unlink()
    elif fault == "cut":
        file.write_bytes(data[: dice.randrange(len(data))])
    elif fault == "flip":
        data[dice.randrange(len(data))] ^= 0x40
        file.write_bytes(data)
    else:
        file.write_bytes(dice.choice(list(file.parent.iterdir())).read_bytes())


@contextlib.contextmanager
def failing_disk(folder: Path, seed: int) -> Iterator[None]:
    """Damages the cache's files, and now and then takes their folder away for a moment."""
    dice, over = random.Random(seed), threading.Event()

    def run() -> None:
        while not over.wait(0.05):
            if dice.random() < 0.05:
                away = folder.rename(folder.with_suffix(".away"))
                time.sleep(0.05)
                away.rename(folder)
            with contextlib.suppress(FileNotFoundError, IndexError):  # The server changes them too.
                damage(dice.choice(list(folder.iterdir())), dice)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def soak(server: subprocess.Popen[bytes], port: int, options: argparse.Namespace) -> None:
    clients = Clients(port, options.seed, options.tolerance)
    first = metrics(port)  # /health was 503 while the model loaded.
    most_files = open_files(server.pid) + 1  # That of the scrape may not have closed yet.
    done: collections.Counter[str] = collections.Counter()
    at_rest = []

    def send(index: int, deadline: float) -> str | None:
        if time.monotonic() > deadline:
            return None
        return clients.send_one(random.Random(f"{options.seed} {index}"))

    for turn, indices in enumerate(np.array_split(np.arange(options.requests), ROUNDS), 1):
        deadline = itertools.repeat(time.monotonic() + options.seconds / ROUNDS)
        with ThreadPoolExecutor(options.clients) as pool:  # Its connections end with it.
            done.update(filter(None, pool.map(send, indices.tolist(), deadline)))
        print(f"{done.total():6} requests, {resident_mib(server.pid):.1f} MiB", flush=True)
        # Stalled clients hold megabytes each, so only an idle server shows a leak.
        if turn in (WARMING_ROUNDS, ROUNDS):
            clients.hang_up(before=time.monotonic())
            await_rest(port, server.pid, most_files)
            at_rest.append(resident_mib(server.pid))
            print(f"        at rest, {at_rest[-1]:.1f} MiB", flush=True)
    clients.fill_the_pool()

    final = metrics(port)
    print(", ".join(f"{count} {kind}" for kind, count in done.most_common()))
    print(
        f"{final['tessera_preemptions_total']:.0f} pre-emptions, "
        f"{final['tessera_cache_hits_total']:.0f} cache hits; the worst logprobs were "
        f"{clients.worst_error:.4f} of the way to another prompt's"
    )
    print(
        f"{final['tessera_prompt_tokens_loaded_total']:.0f} tokens in hits from the tiers, "
        f"{final['tessera_cache_disk_read_bytes_total'] / 2**20:.0f} MiB read from the disk, "
        f"{final['tessera_cache_disk_errors_total']:.0f} disk errors"
    )
    errors = [name for name in final if 'status="5' in name and final[name] > first.get(name, 0)]
    expect(not errors, f"the server counted a 5xx: {errors}")
    growth = at_rest[1] - at_rest[0]
    expect(growth <= options.growth, f"memory grew by {growth:.1f} MiB")
    server.terminate()
    expect(server.wait(PATIENCE) == 0, f"the server exited with status {server.returncode}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tessera", type=Path, default=Path("build/tessera"), metavar="PATH")
    parser.add_argument("-m", "--model", type=Path, metavar="PATH")
    parser.add_argument("--requests", type=int, default=20000, metavar="N")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="send fewer, if they would take longer"
    )
    parser.add_argument("--clients", type=int, default=24, metavar="N", help="at once")
    parser.add_argument("--growth", type=float, default=16, metavar="MIB", help="allowed at rest")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.5,
        help="how far a reply's logprobs may be from those of its prompt alone, "
        "where 1 is the usual distance between two prompts' (default: 0.5)",
    )
    parser.add_argument("flags", nargs="*", help=f"they follow {' '.join(SMALL_POOL)}")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        model, log, port = options.model, Path(folder, "server.log"), free_port()
        cache = Path(folder, "cache")
        flags = [*SMALL_POOL, "--cache-dir", str(cache)]
        if model is None:
            flags += SMALL_TIERS
            model = Path(folder, "tiny-llama.gguf")
            write_gguf(build_model("tiny-llama", None), 1, model)
        command = [str(options.tessera.resolve()), "serve", "-m", "{model}", "--port", "{port}"]
        command += [*flags, *options.flags]
        try:
            with (
                serving(shlex.join(command), model, port, log, PATIENCE) as server,
                failing_disk(cache, options.seed),
            ):
                soak(server, port, options)
        except (Unsound, ServerError, OSError) as error:
            print(*log.read_text().splitlines()[-20:], f"soak: {error}", sep="\n", file=sys.stderr)
            return 1
    print("The server stayed sound.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
