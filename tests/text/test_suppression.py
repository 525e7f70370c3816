"""A model file's suppress_tokens reach the sampler."""

from bench.synth import build_model, write_gguf, writer


def test_a_suppressed_token_is_never_sampled(start_server, tmp_path, monkeypatch):
    plain = writer.tokenizer_metadata
    banned = {"tokenizer.ggml.suppress_tokens": [ord("a")]}
    monkeypatch.setattr(writer, "tokenizer_metadata", lambda *args: plain(*args) | banned)
    path = tmp_path / "model.gguf"
    write_gguf(build_model("tiny-llama", None), 1, path)
    server = start_server(path, "--device", "cpu", "-t", "1")
    bias = {ord("a"): 100, ord("b"): 60}
    for temperature in (0, 1):
        body = {"prompt": "Go", "max_tokens": 4, "logit_bias": bias, "temperature": temperature}
        assert server.post("/v1/completions", body)["choices"][0]["text"] == "bbbb"
