"""Records what transformers computes, in float32, for SmolLM2 and for the tiny models.

usage: PYTHONPATH=. python tests/models/make_model_goldens.py     (needs torch and transformers)

A golden holds a prompt and its greedy reply. For every token but the first it has the token's own
logprob, then the logprobs of the likeliest tokens in that place.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from logprobs import GOLDENS, SMOLLM2, TOP
from tiny_gemma4 import TINY_GEMMAS, write_tiny_gemma
from tiny_models import TINY_MODELS, VOCAB, write_tiny_model

QUESTION = (
    "A lighthouse keeper on the coast of Brittany climbs 187 steps every evening, trims the wick, "
    "winds the clockwork that turns the lens, and writes the weather in his log. In 1902 a storm "
    "cut him off for nineteen days. Write a story about how he kept the light burning."
)


def load(path: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def record(model: Any, prompt: list[int], count: int) -> dict[str, Any]:
    reply: list[int] = []
    step, cache = prompt, None
    for _ in range(count):
        output = model(torch.tensor([step]), past_key_values=cache, use_cache=True)
        step, cache = [int(output.logits[0, -1].argmax())], output.past_key_values
        reply += step
    tokens = torch.tensor(prompt + reply)
    logprobs = model(tokens[None, :-1]).logits[0].double().log_softmax(-1)
    table = torch.hstack([logprobs.gather(1, tokens[1:, None]), logprobs.topk(TOP).values])
    return {
        "transformers": transformers.__version__,
        "prompt": prompt,
        "reply": reply,
        "logprobs": table.round(decimals=4).tolist(),
    }


def save(name: str, golden: dict[str, Any]) -> None:
    fields = [
        f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in golden.items()
    ]
    (GOLDENS / f"{name}.json").write_text("{" + ",\n".join(fields) + "}\n")


def record_tiny_model(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = load(write_tiny_model(name, Path(folder)))
        prompt = np.random.RandomState(1).randint(VOCAB, size=180).tolist()
        save(name, record(model, prompt, 24))


def record_tiny_gemma(name: str) -> None:
    """The reply is longer than any window, and crosses two pages' ends."""
    with tempfile.TemporaryDirectory() as folder:
        model = load(write_tiny_gemma(name, Path(folder)))
        prompt = np.random.RandomState(1).randint(VOCAB, size=170).tolist()
        save(name, record(model, prompt, 100))


def record_smollm2() -> None:
    model, tokenizer = load(SMOLLM2), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    chat = [{"role": "user", "content": QUESTION}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    save("smollm2", record(model, tokenizer.encode(text), 64))


if __name__ == "__main__":
    GOLDENS.mkdir(exist_ok=True)
    for tiny in TINY_MODELS:
        record_tiny_model(tiny)
    for gemma in TINY_GEMMAS:
        record_tiny_gemma(gemma)
    record_smollm2()
