"""The comparisons with transformers notice faults that touch only a few tokens."""

from dataclasses import replace

import numpy as np
import pytest
from logprobs import check_golden, read_golden
from model_io import read_safetensors, write_safetensors
from near_ties import FLOATS
from near_ties import check_golden as check_with_ties
from qwen35_models import values_of
from tiny_models import write_tiny_model

from bench.synth import build_model, write_gguf


@pytest.mark.parametrize("name", ["tiny-qwen35", "tiny-qwen35moe", "tiny-deepseek4"])
def test_one_wrong_embedding_is_no_near_tie(name, targets, start_server, tmp_path):
    golden, model = read_golden(name), build_model(name)
    tokens = golden["prompt"] + golden["reply"]
    token = next(token for token in tokens[len(tokens) // 2 :] if tokens.count(token) == 1)
    (table,) = (tensor for tensor in model.tensors if tensor.name == "token_embd.weight")
    rows = values_of(table).copy()
    rows[token, :2] = 0
    model.tensors[model.tensors.index(table)] = replace(table, values=lambda _: rows)
    write_gguf(model, 1, tmp_path / "model.gguf")
    with pytest.raises(AssertionError, match="as a prompt"):
        check_with_ties(start_server(tmp_path / "model.gguf", *targets[0].flags), name, FLOATS)


def test_the_right_logprobs_of_the_wrong_tokens(targets, start_server, tmp_path):
    """The output matrix has its rows shuffled, but for those of the tokens in the text."""
    golden, folder = read_golden("qwen3_moe"), write_tiny_model("qwen3_moe", tmp_path / "model")
    tensors = read_safetensors(folder)
    output = tensors["lm_head.weight"]
    absent = np.setdiff1d(np.arange(len(output)), golden["prompt"] + golden["reply"])
    output[absent] = output[np.roll(absent, 1)]
    write_safetensors(folder / "model.safetensors", tensors, "F16")
    with pytest.raises(AssertionError, match="as a prompt"):
        check_golden(start_server(folder, *targets[0].flags), "qwen3_moe")
