"""Embeddings and scores against sentence-transformers and transformers, on every device."""

import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from retrieval_models import EMBEDDERS, QUERY, RERANKERS, TEXTS, embed, rank, read_golden

FORMATS = pytest.mark.parametrize("gguf", [False, True], ids=["safetensors", "gguf"])
# The distance between unit vectors, and between logits of about 1. Activations round to f16.
VECTOR_ERROR, LOGIT_ERROR = 0.004, 0.01


def distance(vectors, expected):
    return np.linalg.norm(vectors - expected, axis=1).max()


def tokens_of(server):
    return [server.post("/tokenize", {"content": t, "add_special": True})["tokens"] for t in TEXTS]


@FORMATS
@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings(start_server, tiny, target, name, gguf):
    golden = read_golden(name)
    server = start_server(tiny(name, gguf), *target.flags)
    assert tokens_of(server) == golden["tokens"]
    assert distance(embed(server, TEXTS), golden["embeddings"]) < VECTOR_ERROR


@pytest.mark.parametrize(
    ("name", "gguf"),
    [(name, False) for name in RERANKERS] + [("xlmr-rank", True), ("qwen3-rank", True)],
)
def test_scores(start_server, tiny, target, name, gguf):
    golden = read_golden(name)
    flags = ["--reranking"] if (name, gguf) == ("qwen3-rank", False) else []
    server = start_server(tiny(name, gguf), *target.flags, *flags)
    assert tokens_of(server) == golden["tokens"]
    logits = rank(server, QUERY, TEXTS, raw_scores=True)
    assert np.abs(logits - golden["logits"]).max() < LOGIT_ERROR
    usual = logits if (name, gguf) == ("xlmr-rank", True) else 1 / (1 + np.exp(-logits))
    assert rank(server, QUERY, TEXTS) == pytest.approx(usual)


def test_trained_embedder(start_server, from_hub, target):
    server = start_server(from_hub("sentence-transformers/all-MiniLM-L6-v2"), *target.flags)
    assert distance(embed(server, TEXTS), read_golden("trained")["embeddings"]) < VECTOR_ERROR
    assert json.loads(server.get("/v1/models"))["data"][0]["max_model_len"] == 256


def test_trained_reranker(start_server, from_hub, target):
    server = start_server(from_hub("cross-encoder/ms-marco-MiniLM-L6-v2"), *target.flags)
    assert rank(server, QUERY, TEXTS) == pytest.approx(read_golden("trained")["scores"], abs=0.03)


@pytest.mark.parametrize("name", ["bert-mean", "xlmr-cls", "qwen3-last", "xlmr-rank"])
def test_packing_changes_no_bit(start_server, tiny, target, name):
    server = start_server(tiny(name), *target.flags)

    def results(texts):
        return rank(server, QUERY, texts) if name in RERANKERS else embed(server, texts)

    alone = {text: results([text])[0] for text in TEXTS}
    batches = [random.Random(size).choices(TEXTS, k=size) for size in (2, 5, 17, 40)]
    with ThreadPoolExecutor(len(batches)) as pool:
        for texts, packed in zip(batches, pool.map(results, batches), strict=True):
            np.testing.assert_array_equal(packed, [alone[text] for text in texts])


@pytest.mark.parametrize(
    ("name", "mode"), [("bert-mean", "tensor"), ("qwen3-last", "tensor"), ("qwen3-last", "layer")]
)
def test_split_over_devices(start_server, tiny, name, mode):
    flags = ("--device", "cpu,cpu", "--split-mode", mode, "--tensor-split", "1,1")
    vectors = embed(start_server(tiny(name), *flags), TEXTS)
    assert distance(vectors, read_golden(name)["embeddings"]) < VECTOR_ERROR


def test_flags_override_the_files(start_server, tiny):
    server = start_server(tiny("qwen3-last"), "--pooling", "mean")
    assert distance(embed(server, TEXTS), read_golden("qwen3-mean")["embeddings"]) < VECTOR_ERROR


@pytest.mark.parametrize("preset", ["tiny-llama", "tiny-qwen35", "tiny-gemma4"])
def test_any_decoder_embeds(start_server, synth_model, target, preset):
    server = start_server(synth_model(preset), "--embedding", *target.flags)
    first, same, other = embed(server, ["one text", "one text", "another"])
    assert first @ same == pytest.approx(1) and first @ other < 0.999


def test_what_is_lacking_is_named(refusal, tiny):
    assert "dropped this reranker's pooler" in refusal("inspect", "-m", tiny("bert-rank", True))
    folder = tiny("bert-mean")
    assert "has no classifier" in refusal("serve", "-m", folder, "--reranking")
    (folder / "text").write_text("a " * 2000)
    assert "no perplexity" in refusal("perplexity", "-m", folder, "-f", folder / "text")
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_max_tokens": true}')
    assert 'pooling "max_tokens" is not supported' in refusal("inspect", "-m", folder)
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense"}]')
    assert 'models.Dense" is not supported' in refusal("inspect", "-m", folder)


def test_settings_of_sentence_transformers(start_server, tiny):
    folder = tiny("xlmr-cls")
    expected = embed(start_server(folder), ["query: hello"])
    (folder / "sentence_bert_config.json").write_text('\ufeff{"do_lower_case": true}\r\n')
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    np.testing.assert_array_equal(embed(start_server(folder), ["HELLO"]), expected)


def test_a_length_that_is_no_number_is_refused(refusal, tiny):
    folder = tiny("bert-mean")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": "20"}')
    assert "max_seq_length must be a number" in refusal("inspect", "-m", folder)


def test_inspect_and_bench(tessera, tiny):
    def report(*words):
        return json.loads(subprocess.check_output([tessera, *words, "-m", folder, "--json"]))

    folder = tiny("bert-mean")
    facts = report("inspect")
    assert facts["task"] == "embedding, of 128 dimensions, with mean pooling"
    assert (facts["head_size"], facts["context"]) == (32, 512)
    (row,) = report("bench", "-r", "1")
    assert row["test"] == "pp512" and row["avg_ts"] > 0
