"""Records what transformers' MtpModel drafts, in float32, for the tiny models with an MTP head.

usage: PYTHONPATH=. python tests/models/make_mtp_goldens.py     (needs torch and transformers)

transformers has one step for each MTP layer, and starts at position 1. Here, as in llama.cpp, the
layer reads its own output for each further draft, and position 0 has a hidden state of zeros.
"""

from __future__ import annotations

import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from deepseek4_models import write_folder
from drafts import COMPARED, DRAFTS, SAMPLING, count_accepted
from make_model_goldens import load, save
from qwen35_models import MTP_MODELS, describe, hub_config, hub_tensors
from transformers.modeling_layers import MtpModel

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


def draft(head: Any, tokens: list[int], states: torch.Tensor) -> tuple[list[int], torch.Tensor]:
    """states[p] is the hidden state before tokens[p]."""
    drafts: list[int] = []
    rows = []
    for _ in range(DRAFTS):
        ids = torch.tensor([tokens + drafts])
        positions = torch.arange(ids.shape[1]).expand(4, 1, -1)
        output = head.forward_layer(0, states[None], positions, None, input_ids=ids)[0, -1:]
        rows.append(head.shared_head(output[0]))
        drafts.append(choose(rows[-1], ids.shape[1]))
        states = torch.vstack([states, output])
    return drafts, torch.stack(rows)[:, COMPARED]


@torch.no_grad()
def record(model: Any, head: Any, prompt: list[int]) -> dict[str, Any]:
    golden: dict[str, Any] = {"prompt": prompt, "reply": [], "drafts": [], "logits": []}
    for _ in range(REPLY_TOKENS):
        states = model.model(torch.tensor([prompt + golden["reply"]])).last_hidden_state[0]
        golden["reply"].append(choose(model.lm_head(states[-1]), len(states)))
        states = torch.vstack([torch.zeros_like(states[:1]), states])
        drafts, logits = draft(head, prompt + golden["reply"], states)
        golden["drafts"].append(drafts)
        golden["logits"].append(logits.double().round(decimals=3).tolist())
    return golden


def has_every_outcome(golden: dict[str, Any]) -> bool:
    """Whether rounds of DRAFTS drafts accept none, one and so on."""
    reply, index, counts = golden["reply"], 0, set()
    while index + DRAFTS + 1 < len(reply):
        accepted = count_accepted(golden["drafts"][index], reply[index + 1 :])
        counts.add(accepted)
        index += 1 + accepted
    return len(counts) == DRAFTS + 1


def find_golden(model: Any, head: Any, prompt_tokens: int) -> dict[str, Any]:
    for seed in itertools.count():
        prompt = np.random.RandomState(seed).randint(model.config.vocab_size, size=prompt_tokens)
        try:
            golden = record(model, head, prompt.tolist())
        except NearTie:
            continue
        if has_every_outcome(golden):
            break
    return golden


def record_model(name: str) -> None:
    described = describe(name)
    config = hub_config(described) | {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}
    with tempfile.TemporaryDirectory() as folder:
        model = load(write_folder(Path(folder), config, hub_tensors(described)))
        head = MtpModel.from_pretrained(model).eval()
        goldens = {key: find_golden(model, head, count) for key, count in PROMPT_TOKENS.items()}
    save(name, {"transformers": transformers.__version__, **goldens})


if __name__ == "__main__":
    for tiny in MTP_MODELS:
        record_model(tiny)
