"""The Q8_0 cache and --quantize, through the server."""

import numpy as np
import pytest
from logprobs import Q8_0_CACHE, decode, decode_golden, golden_scores, read_golden, score
from model_io import convert_to_gguf
from tiny_models import write_tiny_model


@pytest.mark.parametrize(
    ("name", "keys", "values", "size"),
    [
        ("qwen3", "q8_0", "q8_0", "1.1 MiB"),
        ("llama", "q8_0", "f16", "392.0 KiB"),
        ("mistral", "f16", "q8_0", "784.0 KiB"),
    ],
)
def test_q8_0_cache(name, keys, values, size, target, start_server, tmp_path):
    model, golden = write_tiny_model(name, tmp_path / name), read_golden(name)
    flags = (*target.flags, "-c", 1024, "-np", 1)
    server = start_server(model, *flags, "-ctk", keys, "-ctv", values)
    assert f"cache {size} ({keys.upper()} keys, {values.upper()} values)" in server.log.read_text()

    tokens = golden["prompt"] + golden["reply"]
    scored = score(server, tokens)
    Q8_0_CACHE.check("as a prompt", scored, golden_scores(golden))
    decoded = decode_golden(server, golden, cache_prompt=False)
    Q8_0_CACHE.check("decoded", decoded, golden_scores(golden)[-len(decoded) :])
    plain = score(start_server(model, *flags), tokens)
    assert not np.array_equal(scored.table, plain.table), "an f16 cache stood in"


@pytest.mark.parametrize("weights", ["Q8_0", "Q4_0"])
def test_quantising_at_load_equals_a_quantised_file(weights, target, start_server, tmp_path):
    folder, prompt = write_tiny_model("qwen3", tmp_path / "qwen3"), read_golden("qwen3")["prompt"]
    flags = (*target.flags, "-c", 1024)
    at_load = start_server(folder, *flags, "--quantize", weights.lower())
    from_file = start_server(convert_to_gguf(folder, tmp_path / "model.gguf", weights), *flags)
    assert f"(quantised to {weights})" in at_load.log.read_text()
    assert np.array_equal(score(at_load, prompt).table, score(from_file, prompt).table)
    assert np.array_equal(decode(at_load, prompt, 8).table, decode(from_file, prompt, 8).table)
