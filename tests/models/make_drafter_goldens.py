"""Records what the tiny drafters' references draft.

usage: PYTHONPATH=. python tests/models/make_drafter_goldens.py [NAME...]
                                                       (needs torch, transformers and speculators)
"""

from __future__ import annotations

import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from drafts import COMPARED, DRAFTS, LEAST_LOGIT, SAMPLING, count_accepted
from logprobs import TINY_VOCAB
from make_model_goldens import save
from reference_drafters import REFERENCES, Reference

# One is so short that position 0 matters, and one ends just after a checkpoint.
PROMPT_TOKENS = {"short": 3, "long": 130}
REPLY_TOKENS = 28
MARGIN = 0.05  # Between the best two scores, so that rounding changes no choice.


class NearTie(Exception):
    pass


def mix_bits(x: np.ndarray) -> np.ndarray:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def choose(logits: torch.Tensor, position: int) -> int:
    """With the noise of kernels/sampling/scores.h."""
    counters = position << 32 | np.arange(len(logits), dtype=np.uint64)
    bits = mix_bits(mix_bits(np.array([SAMPLING["seed"]], np.uint64)) ^ counters) >> 32
    noise = -np.log(-np.log1p(-(bits + 0.5) / 2**32))
    scores = logits + SAMPLING["temperature"] * torch.from_numpy(noise)
    (best, second), (token, _) = scores.topk(2)
    if best - second < MARGIN:
        raise NearTie
    return int(token)


def sample_reply(model: Any, prompt: list[int]) -> list[int]:
    text = list(prompt)
    for _ in range(REPLY_TOKENS):
        text.append(choose(model(torch.tensor([text]), use_cache=False).logits[0, -1], len(text)))
    return text[len(prompt) :]


def record_rounds(reference: Reference, read: Any, text: list[int], count: int) -> dict[str, Any]:
    """Of `count` drafts, after each token of the reply."""
    rounds: dict[str, Any] = {"drafts": [], "logits": []}
    for end in range(len(text) - REPLY_TOKENS + 1, len(text) + 1):
        tokens, rows = text[:end], []
        for logits in reference.logits(read, tokens, count):
            tokens.append(choose(logits, len(tokens)))
            rows.append(logits[COMPARED].double().clamp(LEAST_LOGIT).round(decimals=3).tolist())
        rounds["drafts"].append(tokens[end:])
        rounds["logits"].append(rows)
    return rounds


def has_every_outcome(golden: dict[str, Any]) -> bool:
    """Whether rounds of DRAFTS drafts accept none, one and so on."""
    reply, index, counts = golden["reply"], 0, set()
    while index + DRAFTS + 1 < len(reply):
        accepted = count_accepted(golden["drafts"][index], reply[index + 1 :])
        counts.add(accepted)
        index += 1 + accepted
    return len(counts) == DRAFTS + 1


@torch.no_grad()
def find_golden(reference: Reference, prompt_tokens: int) -> dict[str, Any]:
    for seed in itertools.count():
        prompt = np.random.RandomState(seed).randint(TINY_VOCAB, size=prompt_tokens).tolist()
        try:
            reply = sample_reply(reference.target, prompt)
            text = prompt + reply
            read = reference.read(text)
            golden = {"prompt": prompt, "reply": reply} | record_rounds(
                reference, read, text, DRAFTS
            )
            if prompt_tokens == PROMPT_TOKENS["short"] and not has_every_outcome(golden):
                continue
            if reference.drafts_blocks:
                counts = range(1, DRAFTS)
                golden["shorter"] = {n: record_rounds(reference, read, text, n) for n in counts}
        except NearTie:
            continue
        break
    return golden


def record(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        reference = REFERENCES[name](name, Path(folder))
        goldens = {key: find_golden(reference, count) for key, count in PROMPT_TOKENS.items()}
    save(name, {"transformers": transformers.__version__, **goldens})


if __name__ == "__main__":
    for drafter in sys.argv[1:] or REFERENCES:
        record(drafter)
