#!/usr/bin/env python3
"""Measure speculative decoding on trained weights, over HTTP, in tessera or llama-server.

    bench/speculation.py SmolLM2-360M-Instruct-Q8_0.gguf \\
        --server 'build/tessera serve -m {model} --port {port} -np 1' \\
        --flags='--spec-type ngram-simple' --flags='-md SmolLM2-135M-Instruct-Q8_0.gguf'

The server runs once with --spec-type none, and once with each --flags. Replies are greedy unless a
temperature is given. Rates count from a reply's first token to its last.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

if not __package__:  # Run as a plain script.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.scenarios import Reply, ScenarioError, accepted_drafts, stream
from bench.serving import ServerError, free_port, serving

PLAIN = "--spec-type none"
COLUMNS = ("Tokens", "tok/s", "Speed-up", "Drafts accepted", "Tokens a round", "Same reply")
ROOT = Path(__file__).resolve().parents[1]


def rename(file: str, old: str, new: str) -> str:
    source = (ROOT / file).read_text()
    return (
        f"Here is {file}:\n\n```python\n{source}```\n\n"
        f"Rename `{old}` to `{new}`. Reply with the whole file, and change nothing else."
    )


TASKS = {
    "prose": [
        "Explain to a child why the sea is salty and most lakes are not.",
        "Write a story about a night train that stops at a station which is on no map.",
        "What should I think about before I move from a city to a village?",
    ],
    "code": [
        "Write a Python class for a least-recently-used cache, with get and put.",
        "Write a C function that merges two sorted linked lists, and a main that tries it.",
        "Write a JavaScript function that parses CSV with quoted fields.",
    ],
    "edit": [
        rename("bench/synth/rng.py", "count", "size"),
        rename("bench/synth/model.py", "std", "deviation"),
        rename("bench/serving.py", "port", "number"),
    ],
}


def ask(port: int, prompt: str, tokens: int, temperature: float) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
    return stream(port, "/v1/chat/completions", body | {"temperature": temperature, "seed": 1})


def measure(args: argparse.Namespace, flags: str, log: Path) -> dict[str, list[Reply]]:
    port = free_port()
    with serving(f"{args.server} {flags}", args.model, port, log, timeout=300):
        ask(port, "Count to ten.", 16, args.temperature)  # Warm-up.
        return {
            task: [ask(port, prompt, args.tokens, args.temperature) for prompt in TASKS[task]]
            for task in args.task or TASKS
        }


def rate(replies: list[Reply]) -> float:
    return sum(reply.tokens - 1 for reply in replies) / sum(reply.rest_s for reply in replies)


def markdown_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def table_row(flags: str, task: str, replies: list[Reply], plain: list[Reply]) -> str:
    tokens = sum(reply.tokens for reply in replies)
    drafted = sum(reply.last.get("timings", {}).get("draft_n", 0) for reply in replies)
    accepted = sum(accepted_drafts(reply.last) for reply in replies)
    same = sum(a.text == b.text for a, b in zip(replies, plain, strict=True))
    return markdown_row(
        f"`{flags}`",
        task,
        str(tokens),
        f"{rate(replies):.1f}",
        f"{rate(replies) / rate(plain):.2f}",
        f"{accepted} of {drafted}",
        f"{tokens / (tokens - accepted):.2f}",
        f"{same} of {len(plain)}",
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--server", required=True, metavar="COMMAND", help="with {model} and {port}"
    )
    parser.add_argument(
        "--flags", action="append", required=True, help="that choose a drafter; repeatable"
    )
    parser.add_argument("--task", action="append", choices=TASKS, help="repeatable; default: all")
    parser.add_argument("--tokens", type=int, default=256, help="most in a reply; default: 256")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error("a rate takes 2 tokens at least")

    print(markdown_row("Flags", "Task", *COLUMNS))
    print(markdown_row("---", "---", *["---:"] * len(COLUMNS)))
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        for flags in [PLAIN, *args.flags]:
            try:
                results[flags] = measure(args, flags, log)
            except (ServerError, ScenarioError, OSError) as error:
                tail = log.read_text(errors="replace").splitlines()[-3:]
                print(error, *tail, sep="\nserver: ", file=sys.stderr)
                return 1
            for task, replies in results[flags].items():
                print(table_row(flags, task, replies, results[PLAIN][task]), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
