"""Coding agents that share a server: how many prompt tokens it computes, over the fewest possible.

Sessions take turns, a request at a time. They share a system prompt, call tools in a loop, each
hand one task to a subagent, and send short side requests such as for a title. A session grows to
about 21,000 tokens.
"""

from __future__ import annotations

import itertools
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

Tokens = list[int]
# Has a server continue a prompt with the given reply, and returns the tokens that it found cached.
Send = Callable[[Tokens, Tokens], int]


@dataclass(frozen=True)
class Workload:
    sessions: int = 4
    turns: int = 2
    calls: int = 4  # In a turn.
    subagent_calls: int = 5
    system: int = 9000  # This and the rest are in tokens.
    subagent_system: int = 3000
    question: int = 150
    result: tuple[int, int] = (400, 2400)
    reply: tuple[int, int] = (16, 48)
    vocab: range = range(1000, 30000)


def requests(load: Workload, seed: int = 1) -> Iterator[tuple[Tokens, Tokens]]:
    """Each prompt, and its reply. That repeats one token, so that a bias can force it."""
    dice = random.Random(seed)

    def text(length: int) -> Tokens:
        return dice.choices(load.vocab, k=length)

    def reply() -> Tokens:
        return text(1) * dice.randint(*load.reply)

    system, subagent_system = text(load.system), text(load.subagent_system)

    def tool_loop(history: Tokens, calls: int) -> Iterator[tuple[Tokens, Tokens]]:
        history += text(load.question)
        for call in range(calls + 1):
            answer = reply()
            yield list(history), answer
            history += answer + (text(dice.randint(*load.result)) if call < calls else [])

    def session() -> Iterator[tuple[Tokens, Tokens]]:
        history, delegates_at = list(system), dice.randrange(load.calls)
        for turn in range(load.turns):
            for call, request in enumerate(tool_loop(history, load.calls)):
                yield request
                if dice.random() < 0.5:
                    yield text(load.question), reply()
                if (turn, call) == (0, delegates_at):
                    yield from tool_loop(list(subagent_system), load.subagent_calls)

    for each in itertools.zip_longest(*(session() for _ in range(load.sessions))):
        yield from filter(None, each)


def computed_over_ideal(send: Send, load: Workload) -> float:
    """An ideal cache forgets nothing, and resumes after any token that the model has read."""
    seen: list[Tokens] = []
    computed = ideal = 0
    for prompt, reply in requests(load):
        computed += len(prompt) - send(prompt, reply)
        shared = (len(os.path.commonprefix([prompt, other])) for other in seen)
        ideal += len(prompt) - max(shared, default=0)
        seen.append(prompt + reply[:-1])
    return computed / ideal
