"""The scoreboard's loads for speculative decoding, which are replayed on a server without it.

A random drafter never guesses right, so acceptance is simulated. The drafter runs at its real size,
and the request is tuned until a round yields as many tokens as it does with trained weights.
"""

from __future__ import annotations

import itertools
import math
import random
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from bench.scenarios import Figures, Reply, check_plain, generate, random_tokens
from bench.synth import token_bytes
from bench.synth.presets import QWEN38_27B_DFLASH2

# A reply is sampled, as greedy ones loop. Without filters, the higher the temperature, the more
# the noise that the drafter and the model share decides for both.
UNFILTERED = {"top_k": 0, "top_p": 1, "min_p": 0}
# For qwen3.8-27b-mtp-q4_k_m: about three drafts in four are accepted, and almost none.
ACCEPTING = {"temperature": 0.75, **UNFILTERED}
REJECTING = {"temperature": 0.1, "top_k": 40, "top_p": 0.95, "min_p": 0.05}

PROMPT_TOKENS = 32
REPLY_TOKENS = 256
MAX_TRIALS = 16
TOLERANCE = 0.03  # Of the tokens a round.


@dataclass(frozen=True)
class Run:
    tok_s: float
    replies: list[Reply]

    @property
    def tokens_a_round(self) -> float:
        return sum(r.tokens for r in self.replies) / sum(r.rounds for r in self.replies)


Load = Callable[[int], Run]  # Sends the same requests to any port.


@dataclass(frozen=True)
class Trial:
    name: str
    load: Load
    run: Run  # With speculation.
    settings: Figures = field(default_factory=dict)
    on_target: bool = True  # False if no setting gave the wanted tokens a round.


def seeded(port: int, prompt: list[int], tokens: int, **fields: Any) -> Reply:
    return generate(port, prompt, tokens, seed=prompt[0], cache_prompt=False, **fields)


def one_user(prompt: list[int], tokens: int, **fields: Any) -> Load:
    def load(port: int) -> Run:
        reply = seeded(port, prompt, tokens, **fields)
        return Run((tokens - 1) / reply.rest_s, [reply])

    return load


def many_users(count: int, **fields: Any) -> Load:
    prompts = [random_tokens(PROMPT_TOKENS) for _ in range(count)]
    tokens = REPLY_TOKENS // 2

    def load(port: int) -> Run:
        with ThreadPoolExecutor(count) as pool:
            replies = list(pool.map(lambda prompt: seeded(port, prompt, tokens, **fields), prompts))
        took = max(r.arrivals[-1] for r in replies) - min(r.sent for r in replies)
        return Run(count * tokens / took, replies)

    return load


def tuned(
    port: int,
    name: str,
    wanted: float,
    setting: str,
    load_at: Callable[[float], Load],
    worst: float,
    best: float,
) -> Trial:
    """Bisects a setting, on a logarithmic scale, until a round yields `wanted` tokens.

    The yield is noisy, so each trial draws a new load, and the interval keeps some width.
    """
    trials = []
    for _ in range(MAX_TRIALS):
        value = math.sqrt(worst * best)
        load = load_at(value)
        run = load(port)
        on_target = math.isclose(run.tokens_a_round, wanted, rel_tol=TOLERANCE)
        trials.append(Trial(name, load, run, {setting: value}, on_target))
        if on_target:
            break
        if run.tokens_a_round < wanted:
            worst = math.sqrt(worst * value)
        else:
            best = math.sqrt(best * value)
    return min(trials, key=lambda trial: abs(trial.run.tokens_a_round - wanted))


def mtp(port: int) -> list[Trial]:
    """English and code keep to a vocabulary's first tokens, and some other languages do not."""

    def trial(name: str, **fields: Any) -> Trial:
        def load_at(temperature: float) -> Load:
            prompt = random_tokens(PROMPT_TOKENS)
            return one_user(prompt, REPLY_TOKENS, temperature=temperature, **UNFILTERED, **fields)

        return tuned(port, name, 2.8, "temperature", load_at, worst=0.4, best=1)

    frequent = dict.fromkeys(stable_words(), 100)
    return [trial("simulated_mtp", logit_bias=frequent), trial("simulated_mtp_any_token")]


def dflash2(port: int) -> list[Trial]:
    """The reply keeps to the tokens that the preset's drafter always has as its candidates."""
    fields = {"logit_bias": dict.fromkeys(range(QWEN38_27B_DFLASH2.top_k), 100), **UNFILTERED}

    def load_at(temperature: float) -> Load:
        prompt = random_tokens(PROMPT_TOKENS)
        return one_user(prompt, 2 * REPLY_TOKENS, temperature=temperature, **fields)

    return [tuned(port, "simulated_dflash2", 4.5, "temperature", load_at, worst=0.4, best=1.4)]


def stable_words() -> dict[int, str]:
    """Tokens of a space and three letters. Only such a text encodes to the same ids again."""
    texts = enumerate(token_bytes(40_000))
    return {token: text.decode() for token, text in texts if len(text) == 4 and text[:1] == b" "}


def lookup(port: int) -> list[Trial]:
    """The prediction is the reply itself, with a share of its tokens replaced."""
    words, prompt, tokens = stable_words(), random_tokens(PROMPT_TOKENS), 2 * REPLY_TOKENS
    fields = {"temperature": 2, "logit_bias": dict.fromkeys(words, 100), **UNFILTERED}
    reply = [f" {word}" for word in seeded(port, prompt, tokens, **fields).text.split()]
    others = random.choices(list(words.values()), k=tokens)

    def load_at(share: float) -> Load:
        replaced = set(random.sample(range(tokens), round(share * tokens)))
        text = "".join(others[i] if i in replaced else word for i, word in enumerate(reply))
        return one_user(prompt, tokens, prediction={"type": "content", "content": text}, **fields)

    return [tuned(port, "simulated_lookup", 4, "replaced", load_at, worst=0.3, best=0.08)]


def rejected(port: int) -> list[Trial]:
    load = one_user(random_tokens(PROMPT_TOKENS), REPLY_TOKENS, **REJECTING)
    return [Trial("rejected", load, load(port))]


def users(port: int) -> list[Trial]:
    kinds = {"simulated": ACCEPTING, "rejected": REJECTING}
    loads = {
        f"{kind}_users{count}": many_users(count, **fields)
        for (kind, fields), count in itertools.product(kinds.items(), (32, 128))
    }
    return [Trial(name, load, load(port)) for name, load in loads.items()]


def prefill(port: int) -> list[Trial]:
    prompt = random_tokens(2048)

    def load(port: int) -> Run:
        replies = [seeded(port, prompt, 1) for _ in range(5)]
        return Run(len(prompt) / statistics.median(r.first_token_s for r in replies), replies)

    return [Trial("prefill", load, load(port))]


def compare(trials: list[Trial], plain_port: int) -> Figures:
    figures: Figures = {"changed_replies": 0}
    for trial in trials:
        plain = trial.load(plain_port)
        for ours, theirs in zip(trial.run.replies, plain.replies, strict=True):
            check_plain(theirs.last)
            figures["changed_replies"] += ours.text != theirs.text
        speedup, tokens_a_round = trial.run.tok_s / plain.tok_s, trial.run.tokens_a_round
        own = {"tok_s": trial.run.tok_s, "plain_tok_s": plain.tok_s, **trial.settings}
        if trial.on_target:
            own["speedup"] = speedup
        if tokens_a_round > 1 or not trial.on_target:
            own |= {"tokens_a_round": tokens_a_round, "round_over_step": tokens_a_round / speedup}
        figures |= {f"{trial.name}_{name}": value for name, value in own.items()}
    return figures


SPEEDUPS: dict[str, Callable[[int], list[Trial]]] = {
    "mtp": mtp,
    "dflash2": dflash2,
    "lookup": lookup,
    "rejected": rejected,
    "users": users,
    "prefill": prefill,
}
