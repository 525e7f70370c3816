"""A weight that is NaN or infinite fails the requests that meet it, and no others."""

import json
from dataclasses import replace

import numpy as np
import pytest
from logprobs import decode

from bench.serving import request
from bench.synth import build_model, write_gguf
from bench.synth.formats import F32

BAD = 7
TEXT = [(5 * i) % 200 + 10 for i in range(150)]


def with_a_bad_embedding(preset, value, path):
    def spoil(tensor):
        rows = np.random.RandomState(1).normal(0, tensor.std, tensor.shape[::-1]).astype("<f4")
        rows[BAD, 3] = value
        return replace(tensor, format=F32, values=lambda _: rows.ravel())

    model = build_model(preset)
    model.tensors = [spoil(t) if t.name == "token_embd.weight" else t for t in model.tensors]
    write_gguf(model, 1, path)
    return path


@pytest.mark.parametrize(
    ("preset", "value"),
    [("tiny-quants", np.nan), ("tiny-qwen3", np.inf), ("tiny-deepseek4", np.nan)],
)
def test_a_bad_token_fails_its_request_alone(preset, value, target, tmp_path, start_server):
    model = with_a_bad_embedding(preset, value, tmp_path / "model.gguf")
    server = start_server(model, *target.flags, "-c", 256, "-np", 1)
    before = decode(server, TEXT, 4)
    for prompt in (TEXT + [BAD], TEXT + [BAD, 11, 12], [BAD, *TEXT]):
        status, body = request(server.port, "/v1/completions", {"prompt": prompt}, 300)
        assert status == 500 and "not finite" in json.loads(body)["error"]["message"]
    server.get("/health")
    assert "\ntessera_generation_failures_total 3\n" in server.get("/metrics")
    assert 'cause="the model produced logits that are not finite"' in server.log.read_text()
    assert np.array_equal(decode(server, TEXT, 4).table, before.table)
