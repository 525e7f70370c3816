"""What an image adds to the time to the first token, over a text of as many tokens, and to the
longest gap in another stream. Every image and text is new to the server. It needs Pillow.

usage: python -m bench.images MODEL [-- --mmproj FILE AND OTHER FLAGS OF tessera serve]
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import http.client
import io
import json
import shlex
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

if not __package__:  # Run as a plain script.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.serving import HOST, ServerError, free_port, request, serving

Content = list[dict[str, object]]

TIMEOUT = 600
RANDOM = np.random.default_rng(1)


def new_photo(width: int, height: int) -> Content:
    """Shapes at several scales under sensor noise: about 3 bits a pixel, as in a camera's JPEG."""
    pixels = RANDOM.standard_normal((height, width, 1), np.float32) * 6
    for cell, share in (128, 0.7), (16, 0.2), (4, 0.1):
        coarse = RANDOM.integers(256, size=(height // cell + 1, width // cell + 1, 3), dtype="u1")
        smooth = Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
        pixels = pixels + share * np.asarray(smooth, np.float32)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype("u1")).save(file, "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return [{"type": "image_url", "image_url": {"url": url}}]


def new_text(tokens: int) -> Content:
    """Digits, each of which is a token for Qwen and Gemma."""
    return [{"type": "text", "text": "".join(map(str, RANDOM.integers(10, size=tokens)))}]


def first_token(port: int, content: Content) -> tuple[float, int]:
    """The milliseconds that it took, and the prompt's tokens."""
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    start = time.perf_counter()
    status, reply = request(port, "/v1/chat/completions", body, TIMEOUT)
    elapsed = 1000 * (time.perf_counter() - start)
    if status != 200:
        raise ServerError(f"HTTP {status}: {reply!r}")
    return elapsed, json.loads(reply)["usage"]["prompt_tokens"]


def longest_gap(port: int, contents: list[Content]) -> float:
    """In milliseconds, between the events of a stream, while these are asked one after another."""
    body = {"prompt": "1", "stream": True, "ignore_eos": True, "max_tokens": 3000, "logprobs": 1}
    connection = http.client.HTTPConnection(HOST, port, timeout=TIMEOUT)
    with contextlib.closing(connection), ThreadPoolExecutor(1) as pool:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        events = (time.perf_counter() for line in connection.getresponse() if line.strip())
        times = [next(events)]
        asked = pool.submit(lambda: [first_token(port, content) for content in contents])
        for arrival in events:
            times.append(arrival)
            if asked.done():
                asked.result()
                return 1000 * float(np.diff(times).max())
    return float("nan")  # The stream ended first.


def measure(port: int, width: int, height: int, runs: int) -> str:
    tokens = first_token(port, new_photo(width, height))[1]
    digits = tokens - first_token(port, new_text(tokens))[1] + tokens
    photos = [new_photo(width, height) for _ in range(runs + 2)]
    pairs = [(first_token(port, p), first_token(port, new_text(digits))) for p in photos[:runs]]
    if {count for pair in pairs for _, count in pair} != {tokens}:
        raise ServerError("this model's tokenizer does not give each digit a token")
    image, text = (statistics.median(ms for ms, _ in side) for side in zip(*pairs, strict=True))
    image_gap = longest_gap(port, photos[runs:])
    text_gap = longest_gap(port, [new_text(digits) for _ in range(2)])
    return (
        f"{width:5} x {height:<5} {len(json.dumps(photos[0])) * 3 // 4000:6} {tokens:7} "
        f"{image:9.1f} {text:8.1f} {image - text:9.1f} {image_gap:10.1f} {text_gap:9.1f}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*", help="for tessera serve, after --")
    parser.add_argument("--tessera", default="build/tessera", help="default: %(default)s")
    parser.add_argument("--runs", type=int, default=9, help="of each size; default: 9")
    parser.add_argument(
        "--sizes", default="256x256,1024x1024,1920x1080,4032x3024", help="default: %(default)s"
    )
    args = parser.parse_intermixed_args()

    command = shlex.join([args.tessera, "serve", "-m", "{model}", "--port", "{port}", *args.flags])
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        try:
            with serving(command, args.model, port, log, TIMEOUT):
                print(
                    "       pixels     kB  tokens  image ms  text ms  added ms  image gap  text gap"
                )
                for size in args.sizes.split(","):
                    width, height = map(int, size.split("x"))
                    print(measure(port, width, height, args.runs), flush=True)
        except ServerError as error:
            print(log.read_text(errors="replace")[-2000:], error, file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
