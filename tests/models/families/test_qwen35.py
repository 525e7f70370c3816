"""Qwen3.5 and later against transformers, from every form of file, however sequences are cut."""

import itertools
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from deepseek4_models import write_folder
from logprobs import continue_from
from model_io import refusal_of
from near_ties import (
    FLOATS,
    QUANTISED,
    check_against_cold_runs,
    check_golden,
    random_tokens,
    run_at_once,
)
from qwen35_models import (
    DEEP,
    FLASH_NEXT,
    MODELS,
    as_published,
    describe,
    holding,
    hub_config,
    hub_tensors,
    values_of,
)

from bench.synth import build_model, write_gguf


@pytest.fixture
def gguf(tmp_path):
    """gguf(name, keys, edit) is a tiny model's file, perhaps with other keys; None removes one."""

    def write(name, keys=None, edit=lambda model: None):
        model = describe(name)
        model.hparams = {k: v for k, v in (model.hparams | (keys or {})).items() if v is not None}
        edit(model)
        write_gguf(model, 1, tmp_path / "model.gguf")
        return tmp_path / "model.gguf"

    return write


def hub_contents(name):
    return hub_config(describe(name)), hub_tensors(describe(name))


@pytest.mark.parametrize("name", MODELS)
def test_from_gguf(name, target, gguf, start_server):
    check_golden(start_server(gguf(name), *target.flags), name, FLOATS)


@pytest.mark.parametrize("name", MODELS)
def test_from_safetensors(name, target, start_server, tmp_path):
    contents = hub_contents(name) if name == DEEP else as_published(*hub_contents(name))
    check_golden(
        start_server(write_folder(tmp_path / name, *contents), *target.flags), name, FLOATS
    )


def test_from_safetensors_saved_by_trainers(targets, start_server, tmp_path):
    config, tensors = as_published(*hub_contents(FLASH_NEXT))
    kinds = config["text_config"]["layer_types"]
    kinds[:] = [kind if "linear" in kind else "qwen_sparse_attention" for kind in kinds]
    nested = {
        name.replace("language_model.", "language_model." * 3).replace(
            "model.visual", "model.language_model.visual"
        ): values
        for name, values in tensors.items()
    }
    folder = write_folder(tmp_path / "model", config, nested)
    check_golden(start_server(folder, *targets[0].flags), FLASH_NEXT, FLOATS)


@pytest.mark.parametrize("chunk", [1, 17, 127, 256])
@pytest.mark.parametrize("name", ["tiny-qwen35moe", DEEP])
def test_in_chunks(name, chunk, target, gguf, start_server):
    check_golden(start_server(gguf(name), *target.flags, "-ub", chunk, "-np", 1), name, FLOATS)


@pytest.mark.parametrize(
    "split",
    [("layer", "-ts", "1,5"), ("layer", "-ts", "1,1"), ("expert", "-ts", "1,1")],
    ids=["before-the-table", "layer", "expert"],
)
@pytest.mark.parametrize("name", ["tiny-qwen35moe", DEEP])
def test_on_two_devices(name, split, device_pair, gguf, start_server):
    server = start_server(gguf(name), "--device", device_pair, "-sm", *split)
    check_golden(server, name, FLOATS)
    assert server.log.read_text().count("placement: ") == 2


@pytest.mark.parametrize(
    "flags", [("-ctk", "q8_0", "-ctv", "q8_0"), ("--quantize", "q8_0")], ids=["cache", "weights"]
)
def test_in_eight_bits(flags, target, gguf, start_server):
    check_golden(start_server(gguf(FLASH_NEXT), *target.flags, *flags), FLASH_NEXT, QUANTISED)


@pytest.mark.parametrize(
    "keys",
    [
        {"attention.indexer.top_k": 4096},
        {"attention.indexer.top_k": 120},
        {"ple.eos_token_id": 258},
        {"rope.dimension_count": 128},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", [FLASH_NEXT, DEEP])
def test_the_golden_notices_a_wrong_setting(name, keys, gguf, targets, start_server):
    server = start_server(gguf(name, keys), *targets[0].flags)
    with pytest.raises(AssertionError, match="as a prompt"):
        check_golden(server, name, FLOATS)


def merge_tensors(model):
    tensors = {tensor.name: tensor for tensor in model.tensors}
    for layer, (whole, *parts) in itertools.product(
        range(model.layers),
        [
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("attn_qkv", "attn_q", "attn_k", "attn_v"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
            ("hc_attn_down_inject", "hc_attn_down", "hc_attn_inject"),
            ("hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject"),
            ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
        ],
    ):
        whole, *names = (f"blk.{layer}.{role}.weight" for role in (whole, *parts))
        if found := [tensors.pop(name) for name in names if name in tensors]:
            values = np.concatenate([values_of(tensor) for tensor in found], axis=-2)
            tensors[whole] = holding(found[0], whole, values)
    model.tensors = [*tensors.values()]


def split_table_and_norms(model):
    (table,) = (tensor for tensor in model.tensors if tensor.name.startswith("per_layer_token"))
    model.tensors.remove(table)
    starts = [int(start) for start in model.hparams["ple.head_offsets"][1:]]
    for head, rows in enumerate(np.split(values_of(table), starts)):
        rows = np.vstack([rows, rows[:head]])  # Padding, which the offsets do not count.
        model.tensors.append(holding(table, f"ple_ngram_embd.{head}.weight", rows))
    model.tensors = [
        holding(t, t.name, values_of(t).reshape(4, -1)) if re.search("hc_.*norm", t.name) else t
        for t in model.tensors
    ]


def name_as_ollama(model):
    model.tensors = [
        holding(t, t.name.removesuffix(".bias"), values_of(t)) if "ssm_dt" in t.name else t
        for t in model.tensors
    ]
    model.tensors += [replace(model.tensors[0], name=f"{part}.fc.weight") for part in ("v", "mtp")]


def add_draft_layer(model):
    roles = ("nextn.enorm", "attn_q")
    model.tensors += [replace(model.tensors[0], name=f"blk.4.{role}.weight") for role in roles]


@pytest.mark.parametrize(
    "change",
    [
        ({}, merge_tensors),
        ({}, split_table_and_norms),
        ({"ssm.v_head_reordered": True}, name_as_ollama),
        ({"block_count": 5, "nextn_predict_layers": 1}, add_draft_layer),
        ({"block_count": 5, "nextn_predict_layers": 1},),
        ({"nextn_predict_layers": 1},),
        ({"full_attention_interval": 2, "attention.recurrent_layers": [True, True, True, False]},),
        ({"attention.compress_ratios": [0, 0, 0, 0], "attention.head_count_kv": [0, 0, 0, 1]},),
    ],
    ids=[
        "merged",
        "split",
        "ollama",
        "draft",
        "draft-elsewhere",
        "draft-uncounted",
        "listed",
        "zeros",
    ],
)
def test_other_layouts_of_a_gguf(change, gguf, targets, start_server):
    check_golden(start_server(gguf(FLASH_NEXT, *change), *targets[0].flags), FLASH_NEXT, FLOATS)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"ssm.state_size": 64}, "state_size is 64, and only 128"),
        ({"ssm.group_count": 3}, "does not divide the 4 value heads"),
        ({"attention.recurrent_layers": [True]}, "covers 1 of the 4 layers"),
        ({"rope.dimension_count": 63}, "would turn 63"),
        ({"hyper_connection.count": 2}, "count is 2, and only 4"),
        ({"attention.compress_ratios": [0, 0, 0, 3]}, "power of two"),
        ({"attention.indexer.top_k": 126}, "not whole blocks of 4"),
        ({"ple.layers": [3]}, "not a delta net's layer"),
        ({"ple.layers": None}, "per_layer_token_embd.* not supported"),
        ({"ple.layer_multipliers": [1.0, 2.0, 3.0]}, "multipliers must be a list of whole"),
        ({"ple.head_offsets": [0]}, "has 1 entries, not 16"),
        ({"ple.head_vocab_sizes": [0] * 16}, "head 0 within the table"),
        ({"ple.head_vocab_sizes": [1000] * 16}, "within the table"),
    ],
)
def test_other_files_are_refused_by_name(keys, words, gguf, tessera):
    assert re.search(words, refusal_of(tessera, gguf(FLASH_NEXT, keys)))


@pytest.fixture
def model(chooses, gguf):
    take_all = {"attention.indexer.top_k": 512, "expert_used_count": 16}
    return gguf(DEEP, {} if chooses else take_all)


def test_many_slots_at_once(target, model, chooses, start_server):
    server = start_server(model, *target.flags, "-np", 8, "-ub", 101)
    prompts = [random_tokens(length, length) for length in (1, 2, 66, 110, 127, 128, 241)]
    check_against_cold_runs(server, target, prompts, run_at_once(server, prompts, 24), chooses)


def test_prefix_reuse(target, model, chooses, start_server):
    server = start_server(model, *target.flags)
    text = random_tokens(1, 400)
    continue_from(server, text, 1)
    prompts = [text[:385], text[:300] + random_tokens(2, 9), text + random_tokens(3, 20)]
    replies, cached = zip(*(continue_from(server, p, 24) for p in prompts), strict=True)
    assert cached == (384, 256, 384)
    check_against_cold_runs(server, target, prompts, replies, chooses)


def test_the_preset_has_the_published_files_types():
    tensors = build_model("qwen3.8-flash-next-q2_0").tensors
    assert Counter(tensor.format.name for tensor in tensors) == {
        **{"BF16": 483, "F32": 292, "F16": 1, "Q2_0": 202, "Q3_K": 91, "IQ4_XS": 56, "Q4_K": 38},
        **{"Q4_0": 16, "Q5_K": 16, "Q6_K": 12, "IQ4_NL": 8, "Q5_0": 7, "Q8_0": 2},
    }
