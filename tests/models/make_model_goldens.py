"""Records what transformers computes, in float32, for SmolLM2 and for the tiny models.

usage: PYTHONPATH=. python tests/models/make_model_goldens.py     (needs torch and transformers)

A golden holds a prompt and its greedy reply. For every token but the first it has the token's own
logprob, then the logprobs of the likeliest tokens in that place, whose ids are in "top".
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from logprobs import LISTED, SMOLLM2, TOP, golden_path, golden_scores
from tiny_gemma4 import TINY_GEMMAS, write_tiny_gemma
from tiny_models import TINY_MODELS, VOCAB, write_tiny_model

QUESTION = (
    "A lighthouse keeper on the coast of Brittany climbs 187 steps every evening, trims the wick, "
    "winds the clockwork that turns the lens, and writes the weather in his log. In 1902 a storm "
    "cut him off for nineteen days. Write a story about how he kept the light burning."
)

# Two scores are nearly tied if they differ by less than this many standard deviations of their row:
# about four times what operands of that type change the difference by.
MARGINS = {"f16": 0.01, "int8": 0.1}
TIPPED_RUNS = 24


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
    return {"transformers": transformers.__version__, **score(model, prompt, reply, TOP)}


@torch.no_grad()
def score(model: Any, prompt: list[int], reply: list[int], listed: int) -> dict[str, Any]:
    tokens = torch.tensor(prompt + reply)
    logprobs = model(tokens[None, :-1]).logits[0].double().log_softmax(-1)
    top = logprobs.argsort(descending=True)[:, :listed]
    table = logprobs.gather(1, torch.hstack([tokens[1:, None], top]))
    return {
        "prompt": prompt,
        "reply": reply,
        "top": top.tolist(),
        "logprobs": table.round(decimals=4).tolist(),
    }


class TippedTies(torch.overrides.TorchFunctionMode):
    """Makes every top-k choose as if each score were half a margin higher or lower.

    Runs 2n and 2n + 1 move the scores in opposite ways, so half of such pairs tip a given tie.
    """

    def __init__(self, margin: float, run: int) -> None:
        super().__init__()
        self.step = (-1) ** run * margin / 2
        self.random = np.random.RandomState(run // 2)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.topk, torch.Tensor.topk):
            return func(*args, **(kwargs or {}))
        scores, count = args
        # Rounding moves a softmax's logits by like amounts, and not its probabilities.
        is_softmax = torch.allclose(scores.sum(-1), torch.tensor(1.0))
        logits = (scores.log() if is_softmax else scores).numpy()
        deviation = np.ma.masked_invalid(logits).std(-1, keepdims=True).filled(0)
        moved = logits + self.step * deviation * self.random.choice([-1, 1], logits.shape)
        chosen = torch.from_numpy(moved).topk(count).indices
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


def record_ties(model: Any, golden: dict[str, Any], operands: list[str]) -> dict[str, Any]:
    """Adds the furthest that near ties move each token's logprobs, in hundredths."""
    expected = golden_scores(golden)

    def movement(margin: float, run: int) -> np.ndarray:
        with TippedTies(margin, run):
            moved = golden_scores(score(model, golden["prompt"], golden["reply"], LISTED))
        return moved.errors(expected).mean(axis=1)

    tipped = {}
    for name in operands:
        furthest = np.max([movement(MARGINS[name], run) for run in range(TIPPED_RUNS)], axis=0)
        tipped[name] = np.rint(100 * furthest).astype(int).tolist()
    return golden | {"tipped": tipped}


def save(name: str, golden: dict[str, Any]) -> None:
    fields = [
        f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in golden.items()
    ]
    golden_path(name).write_text("{" + ",\n".join(fields) + "}\n")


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
    golden = record(model, tokenizer.encode(text), 64)
    used = sorted(set(golden["prompt"]).union(*golden["top"]))
    save("smollm2", golden | {"names": {token: tokenizer.decode([token]) for token in used}})


if __name__ == "__main__":
    for tiny in TINY_MODELS:
        record_tiny_model(tiny)
    for gemma in TINY_GEMMAS:
        record_tiny_gemma(gemma)
    record_smollm2()
