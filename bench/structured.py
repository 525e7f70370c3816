#!/usr/bin/env python3
"""Measure decoding under a JSON schema against free decoding, over HTTP.

usage: python -m bench.structured MODEL [-- FLAGS OF tessera serve]
"""

from __future__ import annotations

import argparse
import shlex
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

if not __package__:  # Run as a plain script.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.scenarios import complete
from bench.serving import free_port, serving

PROMPT_TOKENS = 64
FIELDS = {
    "title": {"type": "string", "maxLength": 40},
    "year": {"type": "integer", "minimum": 1900, "maximum": 2100},
    "kind": {"enum": ["book", "film", "song"]},
    "lent": {"type": "boolean"},
}


def schema_for(tokens: int) -> dict[str, object]:
    """So many records that no model, even one with random weights, finishes within `tokens`."""
    closed = {"required": list(FIELDS), "additionalProperties": False}
    record = {"type": "object", "properties": FIELDS, **closed}
    return {"type": "array", "items": record, "minItems": tokens // 8 + 1}


def decode_rates(port: int, tokens: int, constrained: list[bool]) -> list[float]:
    """Tokens a second of requests that run together, each from its first token to its last."""
    wrapper = {"name": "shelf", "schema": schema_for(tokens)}
    fields: dict[str, Any] = {"response_format": {"type": "json_schema", "json_schema": wrapper}}

    def rate(with_schema: bool) -> float:
        reply = complete(
            port, PROMPT_TOKENS, tokens, temperature=1, **fields if with_schema else {}
        )
        return (tokens - 1) / reply.rest_s

    with ThreadPoolExecutor(len(constrained)) as pool:
        return list(pool.map(rate, constrained))


def report(port: int, tokens: int, clients: int, repetitions: int) -> None:
    # What is measured is the mean rate of the requests that are like the first.
    cases = {
        "1 constrained": [True],
        f"{clients} constrained": [True] * clients,
        f"{clients - 1} free beside 1 constrained": [False] * (clients - 1) + [True],
    }

    def mean_rate(mix: list[bool]) -> float:
        rates = zip(decode_rates(port, tokens, mix), mix, strict=True)
        return statistics.mean(rate for rate, kind in rates if kind == mix[0])

    decode_rates(port, 16, [False, True])  # Warms up.
    print("| Requests | tokens/s each | All free | Ratio |\n| --- | ---: | ---: | ---: |")
    for name, mix in cases.items():
        runs = [(mean_rate(mix), mean_rate([False] * len(mix))) for _ in range(repetitions)]
        mixed, free = (statistics.median(column) for column in zip(*runs, strict=True))
        print(f"| {name} | {mixed:.1f} | {free:.1f} | {mixed / free:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*", help="for tessera serve, after --")
    parser.add_argument("--tessera", default="build/tessera", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=300, help="in a reply; default: 300")
    parser.add_argument("--clients", type=int, default=8, help="in a batch; default: 8")
    parser.add_argument("--repetitions", type=int, default=3, help="default: 3")
    args = parser.parse_intermixed_args()
    if args.clients < 2 or args.tokens < 2 or args.repetitions < 1:
        parser.error("it takes 2 clients, 2 tokens and 1 repetition at least")

    pool = args.clients * (PROMPT_TOKENS + args.tokens + 128)
    words = [args.tessera, "serve", "-m", "{model}", "--port", "{port}"]
    words += ["-np", str(args.clients), "-c", str(pool), "--spec-type", "none", *args.flags]
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        try:
            with serving(shlex.join(words), args.model, port, log, timeout=300):
                report(port, args.tokens, args.clients, args.repetitions)
        except Exception as error:
            error.add_note(log.read_text(errors="replace"))
            raise


if __name__ == "__main__":
    main()
