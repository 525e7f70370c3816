"""DFlash, DSpark and EAGLE-3 against speculators, and replies with every kind of drafter."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from draft_schedules import every_schedule, script_of, whole_prompts
from drafter_models import (
    BLOCK_DRAFTERS,
    EAGLE3,
    EAGLE31,
    TARGET,
    describe,
    flat_config,
    hub_tensors,
    speculators_config,
    write_drafter,
)
from drafts import refusal_of, saved

from bench.synth import presets


@pytest.mark.parametrize("name", [*BLOCK_DRAFTERS, EAGLE3])
def test_a_gguf_over_every_schedule(name, target, print_drafts, synth_model, tmp_path):
    drafter = saved(describe(name), tmp_path / "drafter.gguf")
    script_of(every_schedule, name).check(print_drafts, target, synth_model(TARGET), drafter)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, flat_config) for name in (*BLOCK_DRAFTERS, EAGLE3)),
        *((name, speculators_config) for name in ("tiny-dflash2", "tiny-dspark", EAGLE31)),
    ],
)
def test_safetensors_of_each_trainer(name, config, targets, print_drafts, synth_model, tmp_path):
    tensors = hub_tensors(name)
    if name == EAGLE3:
        tensors = {key.replace("layers.0", "midlayer"): values for key, values in tensors.items()}
    drafter = write_drafter(tmp_path, config(name), tensors)
    script_of(whole_prompts, name).check(print_drafts, targets[0], synth_model(TARGET), drafter)


def changed(name, **settings):
    return presets.describe(name, replace(presets.DRAFTERS[name][0], **settings), presets.F16)


@pytest.mark.parametrize(
    ("model", "drafter", "kind"),
    [
        ("tiny-qwen35", changed("tiny-dflash2"), "DFlash2"),
        ("tiny-qwen3moe", changed("tiny-dspark", taps=(0, 1)), "DSpark"),
        ("tiny-gemma4-12b", changed("tiny-dflash", taps=(1,)), "DFlash"),
        ("tiny-llama", changed(EAGLE3, taps=(0, 1, 1)), "EAGLE-3"),
        ("tiny-gemma4", changed("tiny-gemma4-assistant"), "an MTP head"),
        ("tiny-qwen4exp-mtp", None, "an MTP head"),
        ("tiny-deepseek4-mtp", None, "an MTP head"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_replies_are_those_without_it(
    model, drafter, kind, ranks, targets, start_server, synth_model, tmp_path
):
    """In chunks, side by side, on a cache hit, and with the prompt scored."""
    common = {"max_tokens": 24, "ignore_eos": True, "logprobs": 2, "seed": 5}
    common |= {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "frequency_penalty": 0.1}
    prompt = [300 + token * 7 % 200 for token in range(150)]
    bodies = [{"prompt": prompt}, {"prompt": prompt[:1]}, {"prompt": prompt[9:20], "echo": True}]

    def replies(*flags):
        own = ("--device", ",".join([targets[0].device] * ranks), "-tp", ranks)
        own += ("-t", 1, "-c", 1024, "-np", 3, "-ub", 64)
        server = start_server(synth_model(model), *own, *flags)
        with ThreadPoolExecutor() as pool:
            first = [*pool.map(lambda body: server.post("/v1/completions", common | body), bodies)]
        return [*first, server.post("/v1/completions", common | bodies[0])], server.log.read_text()

    flags = ("--spec-draft-n-min", 3, "--spec-draft-n-max", 3)
    if drafter:
        add_bos = presets.PRESETS[model][0].add_bos
        flags += ("-md", saved(replace(drafter, add_bos=add_bos), tmp_path / "drafter.gguf"))
    (plain, _), (fast, log) = replies("--spec-type", "none"), replies(*flags)
    assert f"speculation: lookup and {kind}," in log
    assert [reply["choices"] for reply in fast] == [reply["choices"] for reply in plain]
    assert sum(reply["timings"]["draft_n_accepted"] for reply in fast) > 0


def without(name, key):
    model = changed(name)
    model.metadata.pop(key, None)
    model.tensors = [tensor for tensor in model.tensors if tensor.name != key]
    return model


@pytest.mark.parametrize(
    ("model", "drafter", "words"),
    [
        (TARGET, changed("tiny-dflash", width=256), "embedding_length is 256.* 128"),
        (TARGET, changed("tiny-dflash", taps=(1, 4)), "target_layers .* layer 4,.* 0 to 3"),
        (TARGET, changed("tiny-dflash", block=1), "block_size leaves no row"),
        (TARGET, without("tiny-dflash", "tokenizer.ggml.mask_token_id"), "mask_token_id must name"),
        (TARGET, changed("tiny-dflash2", group_size=48), "conv_group_size does not divide"),
        (TARGET, without("tiny-dspark", "markov_w1.weight"), "markov_w2.* not supported"),
        (TARGET, without(EAGLE3, "d2t"), r"output.weight.*\[448,"),
        ("tiny-deepseek4", changed(EAGLE3), "cannot read those of deepseek4"),
    ],
    ids=["width", "taps", "block", "mask", "groups", "leftover", "vocabulary", "streams"],
)
def test_a_drafter_that_does_not_suit_is_refused(
    model, drafter, words, tessera, synth_model, tmp_path
):
    path = saved(drafter, tmp_path / "other.gguf")
    line = refusal_of(tessera, "-m", synth_model(model), "-md", path)
    assert path.name in line and re.search(words, line)


def test_the_type_that_is_asked_for_is_required(tessera, synth_model):
    model, drafter = synth_model(TARGET), synth_model(EAGLE3)
    assert "needs such a drafter" in refusal_of(tessera, "-m", model, "--spec-type", "draft-dflash")
    line = refusal_of(tessera, "-m", model, "-md", drafter, "--spec-type", "draft-dflash")
    assert re.search("draft-eagle3.*asks for draft-dflash", line)
    assert "only a drafter: give it with -md" in refusal_of(tessera, "-m", drafter)
