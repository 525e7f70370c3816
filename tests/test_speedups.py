"""The scoreboard's rows for speculative decoding reach the acceptance that they claim."""

import random
from dataclasses import replace

import pytest

from bench import speedups
from bench.scenarios import ScenarioError
from bench.synth import presets, write_gguf

NARROW = {"vocab": 40_000, "width": 32, "ffn": 32, "embedding_std": 4.0}
FIXED = ("--spec-draft-n-min", 3, "--spec-draft-n-max", 3)


@pytest.fixture
def start(start_server, tmp_path):
    """start(*flags) serves a model whose logits are as small as those of the 27B with its head."""
    logit_std = presets.PRESETS["qwen3.8-27b-mtp-q4_k_m"][0].logit_std
    architecture = replace(presets.TINY_QWEN35, mtp=True, logit_std=logit_std, **NARROW)
    path = tmp_path / "model.gguf"
    write_gguf(presets.describe("narrow", architecture, presets.F16), 1, path)
    random.seed(1)
    return lambda *flags: start_server(path, "--device", "cpu", "-t", 1, "-np", 1, *flags)


def test_a_text_of_stable_words_encodes_to_their_ids(start):
    words = speedups.stable_words()
    assert start().post("/tokenize", {"content": "".join(words.values())})["tokens"] == list(words)


def test_the_temperature_sets_what_is_accepted_of_a_random_head(start):
    port = start("--spec-type", "draft-mtp", *FIXED).port
    trials = speedups.mtp(port) + speedups.rejected(port)
    figures = speedups.compare(trials, start("--spec-type", "none").port)
    assert figures["simulated_mtp_tokens_a_round"] == pytest.approx(2.8, rel=speedups.TOLERANCE)
    assert trials[-1].run.tokens_a_round < 1.02  # The top 40 of the two may meet by chance.
    assert figures["changed_replies"] == 0
    with pytest.raises(ScenarioError, match="turn speculative decoding off"):
        speedups.compare(trials, port)


def test_the_temperature_sets_what_is_accepted_of_dflash2(start, tmp_path):
    sizes = {"layers": 1, "heads": 1, "kv_heads": 1, "rank": 32, "taps": (1, 3)}
    architecture = replace(presets.QWEN38_27B_DFLASH2, **NARROW, **sizes)
    path = tmp_path / "dflash2.gguf"
    write_gguf(presets.describe("narrow", architecture, presets.F16), 1, path)
    whole_blocks = ("--spec-draft-n-min", 7, "--spec-draft-n-max", 7)
    trials = speedups.dflash2(start("-md", path, "--spec-type", "draft-dflash", *whole_blocks).port)
    figures = speedups.compare(trials, start("--spec-type", "none").port)
    assert figures["simulated_dflash2_tokens_a_round"] == pytest.approx(4.5, rel=speedups.TOLERANCE)
    assert figures["changed_replies"] == 0
