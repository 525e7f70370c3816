"""Compares the logprobs of models that choose experts or keys.

Rounding may tip a near tie between two choices, which moves the logprobs of that token and of some
that follow. A golden's "tipped" says how far each token moves in transformers when near ties are
tipped on purpose. That is a token's only excuse, and a dense model has none.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from logprobs import (
    TINY_VOCAB,
    Scores,
    decode,
    decode_golden,
    golden_scores,
    ids_by_name,
    read_golden,
    score,
)

HEADROOM = 1.5  # A server tips other combinations of ties than those recorded.
# Two runs of a server have no record of their ties. This is the furthest that any golden is tipped.
ANY_TIE = 1.5


@dataclass(frozen=True)
class Agreement:
    operands: str  # What the kernels round to, which decides how near a tie must be.
    median: float
    worst: float

    def check(self, what, actual, expected, excused=0.0):
        """A token may pass `worst` by as much as is `excused`, and few tokens may."""
        errors = actual.errors(expected).mean(axis=1)
        median, strays = np.median(errors), np.sum(errors > self.worst)
        unexcused = errors - excused
        report = (
            f"{what}: median error {median:.5f}, worst {errors.max():.5f}, {strays} of "
            f"{len(errors)} stray, unexcused {unexcused.max():.5f} in row {unexcused.argmax()}"
        )
        print(report)
        assert median <= self.median and unexcused.max() <= self.worst, f"{report}; {self}"
        assert strays <= len(errors) // 10 + 3, report


FLOATS = Agreement("f16", median=0.005, worst=0.02)
# GEMMs with quantised weights may round their other operand to 8 bits.
QUANTISED = Agreement("int8", median=0.07, worst=0.2)


def random_tokens(seed, count):
    return np.random.RandomState(seed).randint(TINY_VOCAB, size=count).tolist()


def check_golden(server, name, agreement):
    golden = read_golden(name)
    expected = golden_scores(golden)
    excused = np.zeros(len(expected))
    if "tipped" in golden:
        excused = HEADROOM * np.array(golden["tipped"][agreement.operands]) / 100
    scored = score(server, golden["prompt"] + golden["reply"])
    agreement.check("as a prompt", scored, expected, excused)
    decoded = decode_golden(server, golden, cache_prompt=True)
    agreement.check("decoded", decoded, expected[-len(decoded) :], excused[-len(decoded) :])


def check_against_cold_runs(server, target, prompts, replies, chooses):
    """Each reply has its own median, so that a bad one cannot hide among good ones. Strays are
    counted over all of them, as one tipped choice can move a whole window of a short reply."""
    warm = cold = Scores([], [])
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + [ids_by_name(TINY_VOCAB)[name] for name in reply.names]
        expected = score(server, tokens)[-len(reply) :]
        errors = reply.errors(expected).mean(axis=1)
        assert np.median(errors) <= FLOATS.median, f"after {len(prompt)} tokens"
        if str(target) == "cpu-scalar":  # These kernels treat a token alike in any step.
            assert not errors.any(), f"after {len(prompt)} tokens"
        warm, cold = warm + reply, cold + expected
    FLOATS.check("all replies", warm, cold, ANY_TIE if chooses else 0.0)


def run_at_once(server, prompts, count):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: decode(server, prompt, count), prompts))
