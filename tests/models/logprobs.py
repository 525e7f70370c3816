"""Asks a server for logprobs, and compares them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOLDENS = Path(__file__).parent / "data"
TOP = 3


@dataclass(frozen=True)
class Scores:
    names: list[str]
    # A row for each token: its own logprob, then the TOP best in its place. Ranks are compared
    # rather than tokens, so a near tie costs no more than its gap.
    table: np.ndarray


@dataclass(frozen=True)
class Tolerance:
    mean: float
    worst: float

    def check(self, what: str, actual: np.ndarray, expected: np.ndarray) -> None:
        assert actual.shape == expected.shape
        errors = np.abs(actual - expected)
        row = errors.max(axis=1).argmax()
        report = f"{what}: mean error {errors.mean():.5f}, worst {errors.max():.5f} in row {row}"
        print(report)
        assert errors.mean() <= self.mean and errors.max() <= self.worst, f"{report}; {self}"


# The weights are transformers' own. What differs is the rounding of operands and of the cache.
ROUNDING = Tolerance(mean=0.01, worst=0.08)


def read_golden(name: str) -> dict[str, Any]:
    return json.loads((GOLDENS / f"{name}.json").read_text())


def scores_of(response: dict[str, Any]) -> Scores:
    logprobs = response["choices"][0]["logprobs"]
    columns = zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    rows = [[own, *sorted(top.values(), reverse=True)[:TOP]] for own, top in columns if top]
    return Scores(logprobs["tokens"][-len(rows) :], np.array(rows, dtype=float))


def _complete(server: Any, prompt: list[int], **fields: Any) -> Scores:
    body = {"prompt": prompt, "temperature": 0, "logprobs": TOP, "cache_prompt": False, **fields}
    return scores_of(server.post("/v1/completions", body))


def score(server: Any, tokens: list[int]) -> Scores:
    """Every token but the first, computed as one prompt."""
    return _complete(server, tokens, max_tokens=0, echo=True)


def decode(server: Any, prompt: list[int], count: int) -> Scores:
    """The greedy reply, computed token by token."""
    return _complete(server, prompt, max_tokens=count, ignore_eos=True)


def check_golden(server: Any, name: str) -> None:
    golden = read_golden(name)
    tokens, expected = golden["prompt"] + golden["reply"], np.array(golden["logprobs"])
    scored = score(server, tokens)
    ROUNDING.check("as a prompt", scored.table, expected)

    # Rounding may decide a near tie the other way. Decoding then goes on from the golden's choice.
    decoded: list[np.ndarray] = []
    while left := len(golden["reply"]) - len(decoded):
        reply = decode(server, tokens[:-left], left)
        for chosen, row in zip(reply.names, reply.table, strict=True):
            place = len(decoded) - len(golden["reply"])
            decoded.append(row)
            if chosen != scored.names[place]:
                _, best, second, *_ = expected[place]
                assert best - second < ROUNDING.worst, f"token {len(decoded)} is {chosen!r}"
                break
    ROUNDING.check("decoded", np.array(decoded), expected[-len(decoded) :])
