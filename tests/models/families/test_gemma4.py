"""Gemma 4 against transformers in float32, and its windows under prefix reuse."""

import numpy as np
import pytest
from logprobs import (
    Q8_0_CACHE,
    Tolerance,
    check_golden,
    continue_from,
    golden_scores,
    read_golden,
    score,
)
from tiny_gemma4 import TINY_GEMMAS, write_tiny_gemma, write_tiny_gemma_gguf

SAME_KEYS = Tolerance(mean=0.01, worst=0.02)  # Other chunks may take kernels that round otherwise.


@pytest.mark.parametrize("name", TINY_GEMMAS)
def test_from_safetensors(name, target, start_server, tmp_path):
    check_golden(start_server(write_tiny_gemma(name, tmp_path / name), *target.flags), name)


@pytest.mark.parametrize("name", TINY_GEMMAS)
def test_from_gguf(name, target, start_server, tmp_path):
    check_golden(start_server(write_tiny_gemma_gguf(name, tmp_path), *target.flags), name)


@pytest.mark.parametrize("chunk", [1, 17, 64, 127])
@pytest.mark.parametrize("name", TINY_GEMMAS)
def test_in_chunks(name, chunk, targets, start_server, tmp_path):
    model = write_tiny_gemma(name, tmp_path / name)
    check_golden(start_server(model, *targets[0].flags, "-ub", chunk), name)


def test_a_quantised_cache(target, start_server, tmp_path):
    name = "gemma4-12b"
    model = write_tiny_gemma(name, tmp_path / name)
    server = start_server(model, *target.flags, "-ctk", "q8_0", "-ctv", "q8_0")
    golden = read_golden(name)
    scored = score(server, golden["prompt"] + golden["reply"])
    Q8_0_CACHE.check("as a prompt", scored, golden_scores(golden))


@pytest.mark.parametrize("name", ["gemma4-e4b", "gemma4-12b"])
def test_a_conversation_longer_than_the_window_is_reused(name, target, start_server, tmp_path):
    server = start_server(write_tiny_gemma(name, tmp_path / name), *target.flags)
    talk = np.random.RandomState(2).randint(256, size=600).tolist()
    continue_from(server, talk[:300], 1)
    # The next turn, that turn again, and one that edits the end of the first.
    turns = [(talk[:450], 256), (talk[:450], 384), (talk[:280] + talk[500:], 256)]
    replies = [continue_from(server, prompt, 1) for prompt, _ in turns]
    for (prompt, least), (reused, cached) in zip(turns, replies, strict=True):
        fresh, none = continue_from(server, prompt, 1, cache_prompt=False)
        assert cached >= least and none == 0
        SAME_KEYS.check(f"after {cached} cached tokens", reused, fresh)
