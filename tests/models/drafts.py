"""Checks a drafter's logits against a golden, over any schedule of steps.

A miswired drafter still gives the right reply, so only its own logits can show the fault. A golden
has, after each token of a sampled reply, the DRAFTS tokens that the drafter goes on with and some
of its logits for each. At this temperature, the noise that both share gets many drafts accepted.
A block's rows see each other, so under "shorter" its golden has the same for each shorter block.
"""

import json
import subprocess
from dataclasses import dataclass, field

import numpy as np
from logprobs import TINY_VOCAB, Tolerance

from bench.synth import write_gguf

DRAFTS = 3
SAMPLING = {"temperature": 5, "seed": 1}
COMPARED = slice(0, TINY_VOCAB, 64)
PAGE_TOKENS = 64
LEAST_LOGIT = -100  # It stands for those of the tokens that a drafter rules out.
# A wrong hidden state at just one position of the long prompt moves some logit by 0.08 or more.
ROUNDING = Tolerance(mean=0.005, worst=0.03)


def saved(model, path):
    write_gguf(model, 1, path)
    return path


def refusal_of(tessera, *flags):
    command = [tessera, "serve", "--device", "cpu", "--port", "0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def count_accepted(drafts, following):
    return next((i for i, draft in enumerate(drafts) if draft != following[i]), len(drafts))


@dataclass
class Sequence:
    golden: dict
    slot: int
    pages: list[int]
    position: int = 0  # Of the next token to go through the model.
    # The drafts in each step that is not yet collected, and how many of them will be accepted.
    in_flight: list[tuple[int, int]] = field(default_factory=list)

    @property
    def text(self):
        return self.golden["prompt"] + self.golden["reply"]

    @property
    def has_a_round_left(self):
        return self.position + DRAFTS + 1 < len(self.text)

    def chunk(self, end, **fields):
        """The known tokens up to `end`. Those of the reply are replayed, as decode."""
        start, self.position = self.position, end
        prompt = len(self.golden["prompt"])
        sample = fields.get("sample", end == prompt)
        span = {"position": start, "tokens": self.text[start:end], "decode": start >= prompt}
        return Span(self, span | fields | {"sample": sample}, self.text[end : end + sample])

    def round(self, count, guess=None):
        """Verifies `count` drafts of the drafter, or else of `guess`."""
        index, following = (
            self.position - len(self.golden["prompt"]),
            self.text[self.position + 1 :],
        )
        drafted = self.golden.get("shorter", {}).get(str(count), self.golden)
        accepted = count_accepted((guess or drafted["drafts"][index])[:count], following)
        span = {
            "position": self.position - sum(accepted for _, accepted in self.in_flight),
            "unverified": sum(drafts for drafts, _ in self.in_flight),
            **{"drafts": count, "guess": guess or [], "decode": True, "sample": True},
        }
        self.position += 1 + accepted
        self.in_flight.append((count, accepted))
        logits = [] if guess else drafted["logits"][index][:count]
        return Span(self, span, following[: 1 + accepted], logits)


@dataclass
class Span:
    sequence: Sequence
    fields: dict
    tokens: list[int]  # That it should give.
    logits: list[list[float]] = field(default_factory=list)

    def describe(self):
        fields = self.fields
        rows = (
            len(fields.get("tokens", [0])) + fields.get("drafts", 0) + fields.get("unverified", 0)
        )
        pages = self.sequence.pages[: (fields["position"] + rows - 1) // PAGE_TOKENS + 1]
        return fields | {"slot": self.sequence.slot, "pages": pages}


class Script:
    """Calls for tests/print_drafts.cpp, and what the golden expects of them."""

    def __init__(self):
        self.calls, self.steps, self.collected = [], [], 0

    def start(self, golden, slot, pages):
        self.calls.append({"start": slot, "prompt": golden["prompt"]})
        return Sequence(golden, slot, pages)

    def restore(self, sequence, position):
        self.calls.append({"restore": sequence.slot})
        sequence.position = position

    def launch(self, *spans):
        self.calls.append({"launch": [span.describe() for span in spans]})
        self.steps.append(spans)

    def collect(self):
        self.calls.append({"collect": True})
        for span in self.steps[self.collected]:
            del span.sequence.in_flight[:1]
        self.collected += 1

    def step(self, *spans):
        self.launch(*spans)
        self.collect()

    def check(self, program, target, model, head=None):
        script = {
            **{"model": str(model), "device": target.device, "kernels": target.kernels},
            **{"max_drafts": DRAFTS, "calls": self.calls, **SAMPLING},
            **({"head": str(head)} if head else {}),
        }
        done = subprocess.run([program], input=json.dumps(script), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        errors, crossings = [], set()
        for number, (spans, result) in enumerate(
            zip(self.steps, json.loads(done.stdout), strict=True)
        ):
            expected = [s.logits[i] for i in range(DRAFTS) for s in spans if i < len(s.logits)]
            actual = np.reshape(result["draft_logits"], (-1, TINY_VOCAB))[:, COMPARED]
            assert len(actual) == len(expected), f"step {number}"
            if expected:
                crossed = (actual <= LEAST_LOGIT) != (np.array(expected) <= LEAST_LOGIT)
                crossings |= {(*expected[row], col) for row, col in np.argwhere(crossed)}
                errors.append(np.abs(np.maximum(actual, LEAST_LOGIT) - expected) * ~crossed)
                assert errors[-1].max() <= ROUNDING.worst, f"logits of step {number}: {errors[-1]}"
            assert result["tokens"] == [t for span in spans for t in span.tokens], f"step {number}"
        errors = np.vstack(errors)
        print(f"{len(errors)} drafts: mean error {errors.mean():.5f}, worst {errors.max():.5f}")
        assert errors.mean() <= ROUNDING.mean
        # DFlash2 keeps its best tokens, and f16 can reorder one near tie for the last place.
        assert len(crossings) <= 1
