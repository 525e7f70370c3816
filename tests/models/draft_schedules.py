"""The orders of steps in which a drafter must give the logits of its golden."""

import itertools

from drafts import DRAFTS, Script
from logprobs import read_golden

PAGES = ([5, 0, 3, 6], [2, 7, 4, 1])


def prefilled(script, golden, slot=0, ends=()):
    sequence = script.start(golden, slot, PAGES[slot])
    for end in (*ends, len(golden["prompt"])):
        script.step(sequence.chunk(end))
    return sequence


def draft_to_the_end(script, sequence, counts=(DRAFTS,)):
    for count in itertools.takewhile(lambda _: sequence.has_a_round_left, itertools.cycle(counts)):
        script.step(sequence.round(count))


def whole_prompts(script, goldens):
    for golden in (goldens["short"], goldens["long"]):  # The second finds the slot used.
        draft_to_the_end(script, prefilled(script, golden))
    draft_to_the_end(script, prefilled(script, goldens["short"]))


def in_chunks(script, goldens):
    draft_to_the_end(script, prefilled(script, goldens["long"], ends=(32, 96, 128)))


def lengths_vary(script, goldens):
    for golden in (goldens["short"], goldens["long"]):
        draft_to_the_end(script, prefilled(script, golden), (0, 2, 1, 0, 0, 3))


def after_guesses(script, goldens):
    """The head must keep up with tokens that it did not draft."""
    sequence = prefilled(script, goldens["short"])
    for right in (2, 0, DRAFTS):
        guess = sequence.text[sequence.position + 1 :][:right] + [0] * (DRAFTS - right)
        script.step(sequence.round(DRAFTS, guess))
        script.step(sequence.round(DRAFTS))


def overlapped(script, goldens):
    sequence = prefilled(script, goldens["short"])
    script.launch(sequence.round(DRAFTS))
    while sequence.has_a_round_left:
        script.launch(sequence.round(DRAFTS))
        script.collect()
    script.collect()


def side_by_side(script, goldens):
    short, long = prefilled(script, goldens["short"]), script.start(goldens["long"], 1, PAGES[1])
    for end in (128, 130):
        script.step(short.round(DRAFTS), long.chunk(end))
    counts = itertools.cycle([(1, 3), (3, 0), (2, 2)])
    while short.has_a_round_left and long.has_a_round_left:
        first, second = next(counts)
        script.step(short.round(first), long.round(second))


def restored(first_end):
    def schedule(script, goldens):
        """A checkpoint at 128 is taken in one slot, which goes on, and restored in the other."""
        golden = goldens["long"]
        first = script.start(golden, 0, PAGES[0])
        script.step(first.chunk(first_end, checkpoint=128))
        if first_end < len(golden["prompt"]):
            script.step(first.chunk(len(golden["prompt"])))
        script.step(first.round(DRAFTS))
        second = script.start(golden, 1, PAGES[0][:2] + PAGES[1][2:])
        script.restore(second, 128)
        script.step(second.chunk(len(golden["prompt"])))
        draft_to_the_end(script, second)

    return schedule


def replayed(script, goldens):
    """As after a pre-emption: part of the reply is known."""
    golden = goldens["short"]
    sequence, prompt = script.start(golden, 0, PAGES[0]), len(golden["prompt"])
    script.step(sequence.chunk(prompt, sample=False))
    script.step(sequence.chunk(prompt + 5, sample=True))
    draft_to_the_end(script, sequence)


SCHEDULES = {
    "chunks": in_chunks,
    "lengths": lengths_vary,
    "guesses": after_guesses,
    "overlapped": overlapped,
    "two-slots": side_by_side,
    "checkpoint-inside": restored(130),
    "checkpoint-at-end": restored(128),
    "replayed": replayed,
}


def script_of(schedule, name):
    script = Script()
    schedule(script, read_golden(name))
    return script


def every_schedule(script, goldens):
    for schedule in SCHEDULES.values():
        schedule(script, goldens)
