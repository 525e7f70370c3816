"""DeepSeek-V4 against transformers, in every dialect, however its sequences are cut or shared."""

import re
from dataclasses import replace

import numpy as np
import pytest
from deepseek4_models import (
    DIALECTS,
    TINY,
    decode_plain,
    hub_config,
    hub_tensors,
    without_choices,
    write_folder,
)
from logprobs import continue_from, decode
from model_io import refusal_of
from near_ties import (
    FLOATS,
    QUANTISED,
    check_against_cold_runs,
    check_golden,
    random_tokens,
    run_at_once,
)

from bench.synth import build_model, write_gguf


@pytest.mark.parametrize("chunk", [1, 127, 256, 512])
def test_agrees_with_transformers_in_chunks(chunk, target, synth_model, start_server):
    server = start_server(synth_model(TINY), *target.flags, "-ub", chunk, "-np", 1)
    check_golden(server, TINY, FLOATS)


@pytest.mark.parametrize("preset", DIALECTS)
def test_dialect_agrees_with_transformers(preset, target, synth_model, start_server):
    # A GPU's scalar kernels round their operands to f16, as its fast ones do.
    agreement = FLOATS if str(target) == "cpu-scalar" else QUANTISED
    check_golden(start_server(synth_model(preset), *target.flags), preset, agreement)


def as_transformers_saves_it(config, tensors):
    kinds = {0: "sliding", 4: "compressed_sparse", 128: "heavily_compressed"}
    config["layer_types"] = [f"{kinds[r]}_attention" for r in config.pop("compress_ratios")]
    hashed = config.pop("num_hash_layers")
    config["mlp_layer_types"] = ["hash_moe"] * hashed + ["moe"] * (3 - hashed)
    config["rope_parameters"] = {
        "main": {"rope_type": "default", "rope_theta": 1e4},
        "compress": {**config.pop("rope_scaling"), "rope_theta": 1.6e5, "attention_factor": 1.0},
    }
    return config, tensors


def as_deepseek_names_it(config, tensors):
    renames = {"model.": "", "embed_tokens": "embed", ".hc_": "_", "attn.norm": "attn.kv_norm"}

    def rename(name):
        for old, new in renames.items():
            name = name if old == ".hc_" and "hc_head" not in name else name.replace(old, new)
        return name

    return config, {rename(k): v for k, v in tensors.items()} | {"mtp.0.enorm.weight": np.ones(128)}


@pytest.mark.parametrize("layout", [as_transformers_saves_it, as_deepseek_names_it])
def test_safetensors_agree_with_transformers(layout, targets, start_server, tmp_path):
    contents = layout(hub_config(TINY), hub_tensors(TINY, decode_plain))
    server = start_server(write_folder(tmp_path / "model", *contents), *targets[0].flags)
    check_golden(server, TINY, FLOATS)


@pytest.fixture
def edited_model(tmp_path):
    """edited_model(keys, edit) is the tiny model with other keys; None removes one."""

    def write(keys, edit=lambda model: None):
        model = build_model(TINY)
        model.hparams = {k: v for k, v in (model.hparams | keys).items() if v is not None}
        edit(model)
        write_gguf(model, 1, tmp_path / "edited.gguf")
        return tmp_path / "edited.gguf"

    return write


@pytest.mark.parametrize(
    "keys",
    [
        {"attention.indexer.top_k": 15},
        {"attention.sliding_window": 17},
        {"rope.scaling.type": "none"},
        {"hyper_connection.sinkhorn_iterations": 2},
        {"swiglu_clamp_shexp": 2.0},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_the_golden_notices_a_wrong_setting(keys, edited_model, targets, start_server):
    server = start_server(edited_model(keys), *targets[0].flags)
    with pytest.raises(AssertionError, match="as a prompt"):
        check_golden(server, TINY, FLOATS)


def add_draft_layer(model):
    model.tensors += [
        replace(model.tensors[0], name=f"blk.3.{name}.weight")
        for name in ("nextn.eh_proj", "attn_q_a")
    ]


def keep_only_draft_layer(model):
    model.tensors = [tensor for tensor in model.tensors if not tensor.name.startswith("blk.")]
    add_draft_layer(model)


def rename_architecture(model):
    model.arch = "deepseek41"


def route_past_the_experts(model):
    model.tensors = [
        replace(t, values=lambda _, t=t: np.full(t.weights, 8, "<i4")) if "tid2eid" in t.name else t
        for t in model.tensors
    ]


WITH_DRAFT = {"block_count": 4, "nextn_predict_layers": 1}


def test_a_draft_layer_is_left_out(edited_model, targets, start_server):
    server = start_server(edited_model(WITH_DRAFT, add_draft_layer), *targets[0].flags)
    check_golden(server, TINY, FLOATS)


def uncompress_layer_1(model):
    model.tensors = [t for t in model.tensors if not t.name.startswith("blk.1.attn_compressor")]


def test_missing_ratios_are_those_of_v4_flash(edited_model, targets, start_server, tessera):
    replies = []
    for ratios in ([0, 0, 4], None):
        model = edited_model({"attention.compress_ratios": ratios}, uncompress_layer_1)
        replies.append(decode(start_server(model, *targets[0].flags), random_tokens(1, 150), 4))
    np.testing.assert_equal(*(reply.table for reply in replies))
    other_pattern = edited_model({"attention.compress_ratios": None})
    assert "blk.1.attn_compressor" in refusal_of(tessera, other_pattern)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            ({"hyper_connection.count": None, "hc_mult": 4},),
            "hyper_connection.count .* before llama",
        ),
        (({}, rename_architecture), "architecture .deepseek41. is not supported"),
        (({"engram.layer_ids": [1]},), "V4.1"),
        ((WITH_DRAFT, keep_only_draft_layer), "draft head"),
        (({"attention.compress_ratios": [0, 128]},), "2 of the 3 layers"),
        (({"attention.compress_ratios": [0, 2, 4]},), "compress_ratios has 2"),
        (({"hyper_connection.count": 2},), "count is 2, and only 4"),
        (({"expert_gating_func": 2},), "expert_gating_func is 2"),
        (({"attention.output_group_count": 3},), "does not divide the 4 heads"),
        (({}, route_past_the_experts), "tid2eid.* index 8"),
    ],
)
def test_other_files_are_refused_by_name(change, words, edited_model, tessera):
    assert re.search(words, refusal_of(tessera, edited_model(*change)))


def test_greedy_runs_repeat_their_bits(target, synth_model, start_server):
    server = start_server(synth_model(TINY), *target.flags)
    first, *others = (decode(server, random_tokens(1, 630), 16) for _ in range(3))
    for again in others:
        assert again.names == first.names
        assert np.array_equal(again.table, first.table)


def test_a_quantised_cache_changes_nothing(targets, synth_model, start_server):
    server = start_server(synth_model(TINY), *targets[0].flags, "-ctk", "q8_0", "-ctv", "q8_0")
    check_golden(server, TINY, FLOATS)


@pytest.fixture
def model(chooses, synth_model, edited_model):
    return synth_model(TINY) if chooses else edited_model({}, without_choices)


def test_many_slots_at_once(target, model, chooses, start_server):
    server = start_server(model, *target.flags, "-np", 8, "-ub", 101)
    prompts = [random_tokens(length, length) for length in (1, 3, 66, 110, 127, 128, 241, 367)]
    check_against_cold_runs(server, target, prompts, run_at_once(server, prompts, 40), chooses)


def test_prefix_reuse(target, model, chooses, start_server):
    server = start_server(model, *target.flags)
    text = random_tokens(1, 530)
    continue_from(server, text, 1)
    prompts = [text, text[:513], text[:450] + random_tokens(2, 9), text + random_tokens(3, 90)]
    replies, cached = zip(*(continue_from(server, p, 40) for p in prompts), strict=True)
    assert all(got >= least for got, least in zip(cached, (512, 512, 384, 512), strict=True))
    check_against_cold_runs(server, target, prompts, replies, chooses)


def test_preemption(target, model, chooses, start_server):
    server = start_server(model, *target.flags, "-np", 4, "-c", 832)
    prompts = [random_tokens(length, length) for length in (90, 101, 115, 126)]
    replies = run_at_once(server, prompts, 260)
    assert re.search(r"^tessera_preemptions_total [1-9]", server.get("/metrics"), re.M)
    check_against_cold_runs(server, target, prompts, replies, chooses)
