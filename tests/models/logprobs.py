"""Asks a server for logprobs, and compares them."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.synth import token_bytes

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOLDENS = Path(__file__).parent / "data"
TINY_VOCAB = 512
TOP = 3  # How many of the likeliest tokens are compared.
LISTED = 10  # A server lists more, so that a token which drops a few ranks is still found.
# A GPU's scalar kernels read the same repacked weights as its fast ones, so a fault in repacking
# cancels out. The CPU's read the file's own layout, and can afford this many tokens at full width.
CPU_TOKENS = 40


@dataclass(frozen=True)
class Scores:
    """A run of tokens, and in the place of each the logprobs of it and of the likeliest tokens."""

    names: list[str]
    logprobs: list[dict[str, float]]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: slice) -> Scores:
        return Scores(self.names[rows], self.logprobs[rows])

    def __add__(self, other: Scores) -> Scores:
        return Scores(self.names + other.names, self.logprobs + other.logprobs)

    @property
    def compared(self) -> list[list[str]]:
        """A row for each token: itself, then the TOP likeliest in its place."""
        return [
            [name, *sorted(row, key=row.__getitem__, reverse=True)[:TOP]]
            for name, row in zip(self.names, self.logprobs, strict=True)
        ]

    @property
    def table(self) -> np.ndarray:
        return self.look_up(self.compared)

    def look_up(self, names: list[list[str]]) -> np.ndarray:
        """A token that a row does not list is at best as likely as the last that it does."""
        table = []
        for wanted, row in zip(names, self.logprobs, strict=True):
            last = sorted(row.values(), reverse=True)[:LISTED][-1]
            table.append([row.get(name, last) for name in wanted])
        return np.array(table, dtype=float)

    def errors(self, expected: Scores) -> np.ndarray:
        """The error of each entry of the expected table. It is that of the same token or, if
        larger, of the same rank, which shows a token that has no place among the likeliest."""
        by_token, by_rank = self.look_up(expected.compared), self.table
        return np.abs(np.stack([by_token, by_rank]) - expected.table).max(axis=0)


@dataclass(frozen=True)
class Tolerance:
    mean: float
    worst: float

    def check(self, what: str, actual: Scores, expected: Scores) -> None:
        errors = actual.errors(expected)
        row = errors.max(axis=1).argmax()
        report = f"{what}: mean error {errors.mean():.5f}, worst {errors.max():.5f} in row {row}"
        print(report)
        assert errors.mean() <= self.mean and errors.max() <= self.worst, f"{report}; {self}"


# The weights are transformers' own. What differs is the rounding of operands and of the cache.
ROUNDING = Tolerance(mean=0.01, worst=0.08)
# Products with quantised weights may round their other operand to 8 bits.
INT8_OPERANDS = Tolerance(mean=0.05, worst=0.5)
# Against transformers, which rounds nothing: 8-bit keys and values cost about 0.02 each.
Q8_0_CACHE = Tolerance(mean=0.04, worst=0.3)


@functools.cache
def ids_by_name(vocab: int) -> dict[str, int]:
    """The generator's tokens, in order, as a server names them."""
    return {
        text.decode() if text.isascii() else f"bytes:\\x{text.hex()}": token
        for token, text in enumerate(token_bytes(vocab))
    }


def golden_path(name: str) -> Path:
    return GOLDENS / ("synth" if name.startswith("tiny-") else "") / f"{name}.json"


def read_golden(name: str) -> dict[str, Any]:
    return json.loads(golden_path(name).read_text())


def golden_scores(golden: dict[str, Any]) -> Scores:
    """A golden names its tokens only if they are not the generator's."""
    names = golden.get("names") or {str(i): name for name, i in ids_by_name(TINY_VOCAB).items()}
    tokens = (golden["prompt"] + golden["reply"])[1:]
    rows = [
        {names[str(token)]: value for token, value in zip([own, *top], values, strict=True)}
        for own, top, values in zip(tokens, golden["top"], golden["logprobs"], strict=True)
    ]
    return Scores([names[str(token)] for token in tokens], rows)


def _complete(server: Any, prompt: list[int], **fields: Any) -> tuple[Scores, int]:
    body = {"prompt": prompt, "temperature": 0, "logprobs": LISTED, "ignore_eos": True, **fields}
    response = server.post("/v1/completions", body)
    logprobs = response["choices"][0]["logprobs"]
    rows = [row for row in logprobs["top_logprobs"] if row]
    scores = Scores(logprobs["tokens"][-len(rows) :], rows)
    assert scores.table[:, 0].tolist() == logprobs["token_logprobs"][-len(rows) :]
    return scores, response["usage"]["prompt_tokens_details"]["cached_tokens"]


def score(server: Any, tokens: list[int]) -> Scores:
    """Every token but the first, computed as one prompt."""
    return _complete(server, tokens, max_tokens=0, echo=True, cache_prompt=False)[0]


def decode(server: Any, prompt: list[int], count: int) -> Scores:
    """The greedy reply, computed token by token."""
    return continue_from(server, prompt, count, cache_prompt=False)[0]


def continue_from(
    server: Any, prompt: list[int], count: int, cache_prompt: bool = True
) -> tuple[Scores, int]:
    """The greedy reply, and how many of the prompt's tokens came from the cache."""
    return _complete(server, prompt, max_tokens=count, cache_prompt=cache_prompt)


def decode_golden(server: Any, golden: dict[str, Any], cache_prompt: bool) -> Scores:
    """Where the server chooses another token, decoding goes on from the golden's choice."""
    tokens, names = golden["prompt"] + golden["reply"], golden_scores(golden).names
    decoded = Scores([], [])
    while left := len(golden["reply"]) - len(decoded):
        reply, _ = continue_from(server, tokens[:-left], left, cache_prompt)
        parted = np.flatnonzero(np.array(reply.names) != names[-left:])
        decoded += reply[: parted[0] + 1] if parted.size else reply
    return decoded


def check_golden(server: Any, name: str) -> None:
    golden = read_golden(name)
    expected = golden_scores(golden)
    ROUNDING.check("as a prompt", score(server, golden["prompt"] + golden["reply"]), expected)

    decoded = decode_golden(server, golden, cache_prompt=False)
    reply = expected[-len(decoded) :]
    for chosen, wanted, (_, best, second, *_) in zip(
        decoded.names, reply.names, reply.table, strict=True
    ):
        assert chosen == wanted or best - second < ROUNDING.worst, f"{chosen!r} is not {wanted!r}"
    ROUNDING.check("decoded", decoded, reply)
