"""DeepSeek-V4 against transformers, in every dialect, however its sequences are cut or shared."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from deepseek4_models import DIALECTS, TINY, decode_plain, hub_config, hub_tensors, write_folder
from logprobs import TOP, decode, read_golden, score, scores_of

from bench.synth import build_model, token_bytes, write_gguf


@dataclass(frozen=True)
class Agreement:
    """Rounding may tip a token's choice of an expert or a row. That moves its logprobs a long way,
    and those of a few neighbours too, so a tenth of the tokens and three more may stray."""

    median: float
    stray: float

    def check(self, what, actual, expected):
        assert actual.shape == expected.shape
        errors = np.abs(actual - expected).mean(axis=1)
        median, strays = np.median(errors), np.sum(errors > self.stray)
        report = f"{what}: median error {median:.5f}, and {strays} of {len(errors)} stray"
        print(report)
        assert median <= self.median and strays <= len(errors) // 10 + 3, f"{report}; {self}"


FLOATS = Agreement(median=0.005, stray=0.02)
# Products with quantised weights may round their other operand to 8 bits.
QUANTISED = Agreement(median=0.07, stray=0.2)

IDS = {
    text.decode() if text.isascii() else f"bytes:\\x{text.hex()}": token
    for token, text in enumerate(token_bytes(build_model(TINY).vocab))
}


def random_tokens(seed, count):
    return np.random.RandomState(seed).randint(len(IDS), size=count).tolist()


def continue_from_cache(server, prompt, count):
    """The greedy reply, and how many of the prompt's tokens came from the cache."""
    body = {"prompt": prompt, "temperature": 0, "logprobs": TOP, "max_tokens": count}
    response = server.post("/v1/completions", {**body, "ignore_eos": True})
    return scores_of(response), response["usage"]["prompt_tokens_details"]["cached_tokens"]


def check_golden(server, name, agreement):
    golden = read_golden(name)
    tokens, expected = golden["prompt"] + golden["reply"], np.array(golden["logprobs"])
    agreement.check("as a prompt", score(server, tokens).table, expected)

    # After a near tie that went the other way, decoding goes on from the golden's choice.
    decoded = []
    while left := len(golden["reply"]) - len(decoded):
        reply, _ = continue_from_cache(server, tokens[:-left], left)
        for chosen, row, wanted in zip(reply.names, reply.table, tokens[-left:], strict=True):
            decoded.append(row)
            if IDS[chosen] != wanted:
                break
    agreement.check("decoded", np.array(decoded), expected[-len(decoded) :])


def check_against_cold_runs(server, target, prompts, replies):
    """Each reply has its own median, so that a bad one cannot hide among good ones. Strays are
    counted over all of them, as one tipped choice can move a whole window of a short reply."""
    colds = []
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + [IDS[name] for name in reply.names]
        colds.append(score(server, tokens).table[-len(reply.names) :])
        errors = np.abs(reply.table - colds[-1]).mean(axis=1)
        assert np.median(errors) <= FLOATS.median, f"after {len(prompt)} tokens"
        if str(target) == "cpu-scalar":  # These kernels treat a token alike in any step.
            assert not errors.any(), f"after {len(prompt)} tokens"
    FLOATS.check("all replies", np.vstack([reply.table for reply in replies]), np.vstack(colds))


def run_at_once(server, prompts, count):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: decode(server, prompt, count), prompts))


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


def refusal_of(tessera, model):
    result = subprocess.run(
        [tessera, "bench", "-m", model, "--device", "cpu"], capture_output=True, text=True
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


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


def test_the_fp8_checkpoint_is_refused_in_favour_of_gguf(tessera, tmp_path):
    config = {**hub_config(TINY), "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    assert "use a GGUF" in refusal_of(tessera, tmp_path)


def test_greedy_runs_repeat_their_bits(target, synth_model, start_server):
    server = start_server(synth_model(TINY), *target.flags)
    first, *others = (decode(server, random_tokens(1, 630), 16) for _ in range(3))
    for again in others:
        assert again.names == first.names
        assert np.array_equal(again.table, first.table)


def test_a_quantised_cache_changes_nothing(targets, synth_model, start_server):
    server = start_server(synth_model(TINY), *targets[0].flags, "-ctk", "q8_0", "-ctv", "q8_0")
    check_golden(server, TINY, FLOATS)


def test_many_slots_at_once(target, synth_model, start_server):
    server = start_server(synth_model(TINY), *target.flags, "-np", 8, "-ub", 101)
    prompts = [random_tokens(length, length) for length in (1, 3, 66, 110, 127, 128, 241, 367)]
    check_against_cold_runs(server, target, prompts, run_at_once(server, prompts, 40))


def test_prefix_reuse(target, synth_model, start_server):
    server = start_server(synth_model(TINY), *target.flags)
    text = random_tokens(1, 530)
    continue_from_cache(server, text, 1)
    prompts = [text, text[:513], text[:450] + random_tokens(2, 9), text + random_tokens(3, 90)]
    replies, cached = zip(*(continue_from_cache(server, p, 40) for p in prompts), strict=True)
    assert all(got >= least for got, least in zip(cached, (512, 512, 384, 512), strict=True))
    check_against_cold_runs(server, target, prompts, replies)


def test_preemption(target, synth_model, start_server):
    server = start_server(synth_model(TINY), *target.flags, "-np", 4, "-c", 832)
    prompts = [random_tokens(length, length) for length in (90, 101, 115, 126)]
    replies = run_at_once(server, prompts, 260)
    assert re.search(r"^tessera_preemptions_total [1-9]", server.get("/metrics"), re.M)
    check_against_cold_runs(server, target, prompts, replies)
