"""GGUF keys that are easy to misread."""

import subprocess

import numpy as np
import pytest
from logprobs import decode
from model_io import gguf_contents, write_gguf
from tiny_models import write_tiny_model

TEXT = [(5 * i) % 200 + 10 for i in range(40)]
YARN = {
    "qwen3.rope.scaling.type": "yarn",
    "qwen3.rope.scaling.factor": 4.0,
    "qwen3.rope.scaling.original_context_length": 128,
}


@pytest.fixture
def gguf_with(tmp_path_factory):
    metadata, tensors = gguf_contents(write_tiny_model("qwen3", tmp_path_factory.mktemp("qwen3")))

    def write(keys):
        path = tmp_path_factory.mktemp("gguf") / "model.gguf"
        write_gguf(path, metadata | keys, tensors, "F16")
        return path

    return write


def test_yarn_attn_factor_does_not_replace_the_gain(gguf_with, start_server):
    """The converter writes it for DeepSeek-R1-0528-Qwen3-8B. Only attn_factor scales the gain."""

    def logprobs(keys):
        server = start_server(gguf_with(YARN | keys), "--device", "cpu", "-c", 256, "-np", 1)
        return decode(server, TEXT, 2).table

    plain = logprobs({})
    assert np.array_equal(logprobs({"qwen3.rope.scaling.yarn_attn_factor": 0.878}), plain)
    assert not np.array_equal(logprobs({"qwen3.rope.scaling.attn_factor": 0.878}), plain)


def test_rotated_weights_are_refused_by_name(gguf_with, tessera):
    model = gguf_with({"prism.hadamard.block_size": 1024})
    result = subprocess.run([tessera, "inspect", "-m", model], capture_output=True, text=True)
    assert result.returncode == 1
    assert '"prism.hadamard.block_size" declares Hadamard-rotated weights' in result.stderr
