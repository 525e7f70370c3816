"""The MTP heads against transformers, from every form of file and over any schedule of steps."""

import itertools
import re
from dataclasses import replace

import drafter_models
import numpy as np
import pytest
from deepseek4_models import write_folder
from draft_schedules import SCHEDULES, every_schedule, script_of, whole_prompts
from drafts import refusal_of, saved
from qwen35_models import (
    FLASH_NEXT_MTP,
    MTP_MODELS,
    as_published,
    describe,
    holding,
    hub_config,
    hub_tensors,
    values_of,
)
from tiny_gemma4 import write_tiny_gemma

from bench.synth import build_model, mtp_head_of, presets

DENSE, MOE = MTP_MODELS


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


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *itertools.product((*MTP_MODELS, FLASH_NEXT_MTP), (in_gguf, beside_gguf, in_safetensors)),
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


def test_flash_next_over_every_schedule(target, print_drafts, tmp_path):
    files = in_gguf(describe(FLASH_NEXT_MTP), tmp_path)
    script_of(every_schedule, FLASH_NEXT_MTP).check(print_drafts, target, *files)


def as_ds4_has_it(head):
    """Under DeepSeek's own prefix, with a matrix for each half of the input."""
    tensors = []
    for tensor in head.tensors:
        name = re.sub(r"^blk\.\d+\.(nextn\.)?(shared_head_)?", "", tensor.name)
        name = "mtp.0." + name.replace("output_hc", "hc_head")
        values = values_of(tensor)
        halves = (
            zip(("e_proj", "h_proj"), np.hsplit(values, 2), strict=True) if "eh_" in name else ()
        )
        tensors += [
            holding(tensor, name.replace("eh_proj", own), half.copy()) for own, half in halves
        ] or [holding(tensor, name, values)]
    return replace(head, arch="deepseek4_mtp_support", hparams={}, tensors=tensors)


@pytest.mark.parametrize("form", ["llama.cpp", "ds4", "safetensors"])
def test_deepseek4(form, target, print_drafts, tmp_path):
    model, head = drafter_models.deepseek4_parts()
    if form == "safetensors":
        files = [write_folder(tmp_path, *drafter_models.deepseek4_hub())]
    else:
        head = as_ds4_has_it(head) if form == "ds4" else head
        files = [*in_gguf(model, tmp_path), saved(head, tmp_path / "mtp.gguf")]
    schedule = every_schedule if form == "llama.cpp" else whole_prompts
    script_of(schedule, drafter_models.DEEPSEEK4_MTP).check(print_drafts, target, *files)


@pytest.mark.parametrize("form", ["gguf", "safetensors"])
def test_gemmas_assistant(form, target, print_drafts, tmp_path):
    name, schedule = drafter_models.ASSISTANT, whole_prompts
    if form == "gguf":
        head, schedule = saved(build_model(name), tmp_path / "mtp.gguf"), every_schedule
    else:
        tensors = drafter_models.hub_tensors(name) | {
            "masked_embedding.token_ordering": np.arange(8)
        }
        config = drafter_models.assistant_config()
        head = drafter_models.write_drafter(tmp_path / "head", config, tensors)
    model = write_tiny_gemma(drafter_models.ASSISTED, tmp_path / "model")
    script_of(schedule, name).check(print_drafts, target, model, head)


@pytest.mark.parametrize("norm", ["enorm", "hnorm", "shared_head_norm"])
def test_the_golden_notices_a_wrong_norm(norm, targets, print_drafts, tmp_path):
    model = describe(DENSE)
    model.tensors = [
        holding(t, t.name, values_of(t)[::-1].copy()) if f".{norm}." in t.name else t
        for t in model.tensors
    ]
    with pytest.raises(AssertionError, match="logits of step 1:"):
        script_of(whole_prompts, DENSE).check(print_drafts, targets[0], *in_gguf(model, tmp_path))


def assistant_with(**settings):
    return presets.describe("head", replace(presets.TINY_GEMMA4_ASSISTANT, **settings), presets.F16)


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
        ("tiny-deepseek4", head_with(), "no MTP head for this deepseek4 model"),
        ("tiny-gemma4", assistant_with(target_width=64), "embedding_length_out is 64.* 128"),
        ("tiny-gemma4-12b", assistant_with(), "no layer of the model has the KV heads"),
    ],
    ids=[
        "width",
        "vocabulary",
        "depth",
        "feed-forward",
        "experts",
        "family",
        "flash-next",
        "deepseek",
        "backbone",
        "kv-heads",
    ],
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
