"""Tiny embedders and rerankers, laid out as their own tools and llama.cpp's converter wrote them.

A golden from make_goldens.py holds the saved files, each tensor's name and shape, and the
converter's metadata. The weights follow from their names.
"""

import base64
import gzip
import json
from pathlib import Path

import numpy as np
from model_io import write_gguf, write_safetensors

from bench.synth.rng import Stream

DATA = Path(__file__).parent / "data"
EMBEDDERS = ["bert-mean", "xlmr-cls", "qwen3-last", "qwen3-mean"]
RERANKERS = ["bert-rank", "xlmr-rank", "qwen3-rank", "qwen3-classifier"]

QUERY = "How many people live in Zürich?"
TEXTS = [
    "Hello, World!",
    "a",
    "  Ünïcödé café, nai\u0308ve İstanbul; ÅNGSTRÖM\tand\r\nmore   spaces ",
    "東京は日本の首都です。한국어 and Привет мир",
    "ﬁne ＦＵＬＬ width, zero\u200bwidth, soft\u00adhyphen, no\u00a0break \x07 🙂👍🏽",
    "don't re-use $3.50 (x^2 + y_1) «quoted» — dash " + "z" * 101,
    "People live in the city of Zürich, which lies at the end of a long lake. " * 4,
]


def read_golden(name):
    return json.loads(gzip.decompress((DATA / f"{name}.json.gz").read_bytes()))


def weights_of(shapes):
    tensors = {}
    for name, shape in shapes.items():
        spread = 0.2 if len(shape) == 1 else 1.0 if "embed" in name else shape[-1] ** -0.5
        values = Stream(1, name).bell(spread, int(np.prod(shape))).reshape(shape)
        values += name.lower().endswith("norm.weight")
        tensors[name] = values.astype(np.float16).astype(np.float32)
    return tensors


def write_folder(golden, folder):
    for name, contents in golden["files"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    write_safetensors(folder / "model.safetensors", weights_of(golden["shapes"]), "F32")
    return folder


def write_converted(golden, path):
    source = weights_of(golden["shapes"])
    tensors = {
        name: (source[origin] if rows is None else source[origin][rows]).reshape(shape)
        for name, (origin, rows, shape) in golden["gguf"]["tensors"].items()
    }
    write_gguf(path, golden["gguf"]["metadata"], tensors, "F16")
    return path


def embed(server, inputs, **fields):
    body = {"input": inputs, "encoding_format": "base64", **fields}
    data = server.post("/v1/embeddings", body)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data])


def rank(server, query, documents, **fields):
    """The scores, in the documents' order."""
    reply = server.post("/v1/rerank", {"query": query, "documents": documents, **fields})
    scores = {result["index"]: result["relevance_score"] for result in reply["results"]}
    return np.array([scores[index] for index in range(len(documents))])
