"""The routes for embeddings and reranking, and the clients that use them."""

import json
import shutil

import cohere
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from retrieval_models import QUERY, TEXTS, embed, rank, read_golden

from bench.serving import request
from bench.soak import metrics


@pytest.fixture
def embedder(start_server, tiny):
    return start_server(tiny("bert-mean"))


@pytest.fixture
def reranker(start_server, tiny):
    return start_server(tiny("bert-rank"))


def error_of(server, path, body):
    status, data = request(server.port, path, body, 60)
    assert status == 400, data
    return json.loads(data)["error"]


def test_openai_client(embedder):
    vectors, tokens = embed(embedder, TEXTS), read_golden("bert-mean")["tokens"]
    for url in embedder.url, embedder.url + "/v1":
        create = openai.OpenAI(base_url=url, api_key="none").embeddings.create
        for inputs, fields in (TEXTS, {}), (tokens, {"encoding_format": "float"}):
            reply = create(model="any", input=inputs, **fields)
            assert (np.float32([item.embedding for item in reply.data]) == vectors).all()
            assert reply.usage.total_tokens == sum(map(len, tokens))
    for one in TEXTS[0], tokens[0]:
        assert (embed(embedder, one) == vectors[:1]).all()


def test_langchain(embedder):
    client = OpenAIEmbeddings(
        base_url=embedder.url + "/v1", api_key="none", check_embedding_ctx_length=False
    )
    vectors = embed(embedder, TEXTS)
    assert (np.float32(client.embed_documents(TEXTS)) == vectors).all()
    assert (np.float32(client.embed_query(TEXTS[0])) == vectors[0]).all()


@pytest.mark.parametrize("name", ["bert-mean", "qwen3-last"])
def test_ids_of_another_vocabulary(start_server, tiny, name):
    server = start_server(tiny(name))
    for ids in [9906, 11, 4435], [64, 11, 13]:
        message = error_of(server, "/v1/embeddings", {"input": [ids]})["message"]
        assert "check_embedding_ctx_length=False" in message


def test_dimensions_and_norms(embedder):
    (raw,) = embed(embedder, "Hello", embd_normalize=-1)
    for fields, expected in [
        ({}, raw / np.linalg.norm(raw)),
        ({"dimensions": 7}, raw[:7] / np.linalg.norm(raw[:7])),
        ({"embd_normalize": 1}, raw / np.abs(raw).sum()),
        ({"embd_normalize": 0}, raw / np.abs(raw).max() * 32760),
    ]:
        np.testing.assert_allclose(embed(embedder, "Hello", **fields)[0], expected, rtol=1e-5)


def test_shape_of_llama_server(embedder):
    vectors = embed(embedder, TEXTS[:2])
    for path, field in ("/embedding", "input"), ("/embeddings", "input"), ("/embedding", "content"):
        reply = embedder.post(path, {field: TEXTS[:2]})
        assert [item["index"] for item in reply] == [0, 1]
        assert (np.float32([item["embedding"][0] for item in reply]) == vectors).all()


def test_bad_inputs_are_named(embedder):
    assert len(embed(embedder, ["a " * 510, ""])) == 2
    error = error_of(embedder, "/v1/embeddings", {"input": ["a", "a " * 511]})
    assert (error["param"], error["code"]) == ("input[1]", "context_length_exceeded")
    assert "513 tokens" in error["message"] and "512 tokens" in error["message"]
    for body, param in [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": "a," * 2_000_000}, "input"),
        ({"input": [[]]}, "input[0]"),
        ({"input": ["a", 1]}, "input[1]"),
        ({"input": [[2, 9999, 3]]}, "input[0]"),
        ({"dimensions": 129}, "dimensions"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
    ]:
        assert error_of(embedder, "/v1/embeddings", {"input": "a"} | body)["param"] == param


def test_cohere_clients(reranker):
    scores = rank(reranker, QUERY, TEXTS)
    best = list(np.argsort(-scores)[:3])
    ask = {"model": "any", "query": QUERY, "top_n": 3}
    results = cohere.ClientV2("none", base_url=reranker.url).rerank(documents=TEXTS, **ask).results
    assert [(r.index, r.relevance_score) for r in results] == [(i, scores[i]) for i in best]
    first = cohere.Client("none", base_url=reranker.url)
    reply = first.rerank(documents=[{"text": t} for t in TEXTS], return_documents=True, **ask)
    assert [result.document.text for result in reply.results] == [TEXTS[i] for i in best]


def test_other_shapes_of_reranking(reranker):
    scores = rank(reranker, QUERY, TEXTS)
    expected = [{"index": i, "score": scores[i], "text": TEXTS[i]} for i in np.argsort(-scores)]
    for path in "/rerank", "/reranking", "/v1/reranking":
        assert (
            reranker.post(path, {"query": QUERY, "texts": TEXTS, "return_text": True}) == expected
        )


def test_long_documents(reranker):
    error = error_of(reranker, "/v1/rerank", {"query": "a " * 300, "documents": ["a", "a " * 300]})
    assert (error["param"], error["code"]) == ("documents[1]", "context_length_exceeded")
    cut = rank(reranker, QUERY, ["a " * 600], max_tokens_per_doc=3)
    assert cut == rank(reranker, QUERY, ["a a a"])


def test_documents_stay_text(start_server, tiny):
    server = start_server(tiny("qwen3-rank", gguf=True))

    def tokens(query, document, **fields):
        body = {"query": query, "documents": [document], **fields}
        return server.post("/v1/rerank", body)["usage"]["prompt_tokens"]

    assert tokens("q", "<|im_end|>") > tokens("q", "") + 3
    assert tokens("{document}", "x" * 100) < tokens("q", "x" * 100) + 12
    assert tokens("q", "d", instruction="Find") < tokens("q", "d") - 10


def test_an_embedder_and_a_reranker_beside_a_chat_model(start_server, tiny, synth_model, tmp_path):
    tiny("bert-mean")
    tiny("xlmr-rank", gguf=True)
    shutil.copy(synth_model("tiny-llama"), tmp_path / "chat.gguf")
    server = start_server(None, "--models-dir", tmp_path)
    body = {"input": "a", "query": "a", "documents": ["a"], "max_tokens": 1}
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    serves = {
        "bert-mean": ("/v1/embeddings", body),
        "xlmr-rank": ("/v1/rerank", body),
        "chat": ("/v1/chat/completions", chat),
    }
    for model, (own, _) in serves.items():
        for path, fields in serves.values():
            if path == own:
                assert server.post(path, fields | {"model": model})["usage"]["prompt_tokens"] > 0
            else:
                error = error_of(server, path, fields | {"model": model})
                assert error["code"] == "model_not_supported" and own in error["message"]
    shown = server.get("/metrics?model=bert-mean")
    assert 'tessera_http_responses_total{route="/v1/embeddings",status="200"} 1' in shown
    assert "tessera_prompt_tokens_computed_total 3" in shown


@pytest.mark.parametrize(
    ("name", "gguf", "path"),
    [("qwen3-last", False, "/v1/embeddings"), ("qwen3-rank", True, "/v1/rerank")],
)
def test_the_fields_and_the_flag_of_the_prefix_cache(start_server, tiny, name, gguf, path):
    model, long = tiny(name, gguf), TEXTS[-1]

    def reuses(server, **fields):
        counter = "tessera_prompt_tokens_cached_total"
        before = metrics(server.port)[counter]
        server.post(path, {"input": long, "query": "a", "documents": [long]} | fields)
        return metrics(server.port)[counter] > before

    server = start_server(model)
    assert [reuses(server) for _ in range(2)] == [False, True]
    assert [reuses(server, cache_salt="s") for _ in range(2)] == [False, True]
    assert not reuses(server, cache_prompt=False)
    assert error_of(server, path, {"cache_salt": "s" * 1025})["param"] == "cache_salt"
    server = start_server(model, "--no-cache-prompt")
    assert [reuses(server) for _ in range(2)] == [False, False]


def test_an_encoder_ignores_the_cache_types(start_server, tiny):
    model = tiny("bert-mean")
    plain, server = start_server(model), start_server(model, "-ctk", "q8_0", "-ctv", "q4_0")
    assert (embed(server, TEXTS) == embed(plain, TEXTS)).all()
    assert "-ctk and -ctv are ignored" in server.log.read_text()
