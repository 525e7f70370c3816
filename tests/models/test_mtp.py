"""Qwen's MTP head against transformers, from every form of file and over any schedule of steps."""

import itertools
import re
import subprocess
from dataclasses import replace

import pytest
from deepseek4_models import write_folder
from drafts import DRAFTS, Script
from logprobs import read_golden
from qwen35_models import MTP_MODELS, as_published, describe, hub_config, hub_tensors, values_of
from test_qwen35 import holding

from bench.synth import build_model, mtp_head_of, presets, write_gguf

DENSE, MOE = MTP_MODELS
PAGES = ([5, 0, 3, 6], [2, 7, 4, 1])


@pytest.fixture(scope="session")
def print_drafts(tessera):
    path = tessera.parent / "tests" / "print_drafts"
    assert path.is_file(), "build the target print_drafts, as `make test` does"
    return path


def saved(model, path):
    write_gguf(model, 1, path)
    return path


def in_gguf(model, folder):
    return [saved(model, folder / "model.gguf")]


def beside_gguf(model, folder):
    tensors = [t for t in model.tensors if not t.name.startswith(f"blk.{model.layers}.")]
    keys = model.hparams | {"block_count": model.layers}
    del keys["nextn_predict_layers"]
    rest = replace(model, tensors=tensors, hparams=keys)
    return [*in_gguf(rest, folder), saved(mtp_head_of(model), folder / "mtp-model.gguf")]


def with_own_tables(model, folder):
    """They are multiples of the model's, which the norms beside them make up for."""
    tensors = {t.name.removesuffix(".weight"): t for t in model.tensors}
    nextn = f"blk.{model.layers}.nextn."
    for role, source, factor in (
        ("embed_tokens", "token_embd", -1),
        ("enorm", nextn + "enorm", -1),
        ("shared_head_head", "output", 2),
        ("shared_head_norm", nextn + "shared_head_norm", 0.5),
    ):
        values = factor * values_of(tensors[source])
        tensors[nextn + role] = holding(tensors[source], f"{nextn}{role}.weight", values)
    return in_gguf(replace(model, tensors=[*tensors.values()]), folder)


def in_safetensors(model, folder):
    return [write_folder(folder, *as_published(hub_config(model), hub_tensors(model)))]


def with_experts_apart(model, folder):
    """The head's experts are a tensor each, though the model's are stacked."""
    tensors, experts = hub_tensors(model), "mtp.layers.0.mlp.experts"
    pairs = zip(
        *(tensors.pop(f"{experts}.{role}_proj") for role in ("gate_up", "down")), strict=True
    )
    for index, (gate_up, down) in enumerate(pairs):
        half = len(gate_up) // 2
        parts = {"gate": gate_up[:half], "up": gate_up[half:], "down": down}
        tensors |= {f"{experts}.{index}.{role}_proj.weight": part for role, part in parts.items()}
    return [write_folder(folder, hub_config(model), tensors)]


def beside_safetensors(model, folder):
    """A GGUF head, whose norms have their 1 added, for a model whose norms do not."""
    config, tensors = hub_config(model), hub_tensors(model)
    rest = {name: values for name, values in tensors.items() if not name.startswith("mtp.")}
    return [write_folder(folder, config, rest), saved(mtp_head_of(model), folder / "mtp.gguf")]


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


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *itertools.product(MTP_MODELS, (in_gguf, beside_gguf, in_safetensors)),
        (DENSE, with_own_tables),
        (DENSE, beside_safetensors),
        (MOE, with_experts_apart),
    ],
)
def test_from_each_form_of_file(name, form, target, print_drafts, tmp_path):
    script_of(whole_prompts, name).check(print_drafts, target, *form(describe(name), tmp_path))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_over_each_schedule(schedule, target, print_drafts, synth_model):
    script_of(SCHEDULES[schedule], DENSE).check(print_drafts, target, synth_model(DENSE))


@pytest.mark.parametrize("norm", ["enorm", "hnorm", "shared_head_norm"])
def test_the_golden_notices_a_wrong_norm(norm, targets, print_drafts, tmp_path):
    model = describe(DENSE)
    model.tensors = [
        holding(t, t.name, values_of(t)[::-1].copy()) if f".{norm}." in t.name else t
        for t in model.tensors
    ]
    with pytest.raises(AssertionError, match="logits of step 1:"):
        script_of(whole_prompts, DENSE).check(print_drafts, targets[0], *in_gguf(model, tmp_path))


def refusal_of(tessera, *flags):
    command = [tessera, "serve", "--device", "cpu", "--port", "0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def head_with(**settings):
    architecture = replace(presets.TINY_QWEN35, mtp=True, **settings)
    return mtp_head_of(presets.describe("head", architecture, presets.F16))


@pytest.mark.parametrize(
    ("model", "head", "words"),
    [
        ("tiny-qwen35", head_with(width=256), "embedding_length is 256.* 128"),
        ("tiny-qwen35", head_with(vocab=1024), "1024 tokens.* 512"),
        ("tiny-qwen35", head_with(layers=8), "of 4 layers"),
        ("tiny-qwen35", head_with(ffn=256), "ffn_gate.*256"),
        ("tiny-qwen35", mtp_head_of(build_model(MOE)), "expert_count is 16.* 0"),
        ("tiny-qwen3", head_with(), "no MTP head for this qwen3 model"),
        ("tiny-qwen4exp", head_with(), "no MTP head for this qwen4exp model"),
    ],
    ids=["width", "vocabulary", "depth", "feed-forward", "experts", "family", "flash-next"],
)
def test_a_head_of_another_model_is_refused(model, head, words, tessera, synth_model, tmp_path):
    path = saved(head, tmp_path / "mtp-other.gguf")
    line = refusal_of(tessera, "-m", synth_model(model), "-md", path)
    assert path.name in line and re.search(words, line)


def test_a_head_is_not_a_model(tessera, tmp_path):
    line = refusal_of(tessera, "-m", saved(head_with(), tmp_path / "head.gguf"))
    assert re.search("only an MTP head.*-md", line)


def test_a_head_is_required_if_asked_for(tessera, synth_model):
    line = refusal_of(tessera, "-m", synth_model("tiny-qwen35"), "--spec-type", "draft-mtp")
    assert "no MTP head" in line
