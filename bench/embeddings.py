"""Embeddings a second over HTTP, on inputs of mixed length, against llama-server or
sentence-transformers.

    python -m bench.embeddings make /tmp/large --shape large       needs transformers
    python -m bench.embeddings run /tmp/large --sentence-transformers cuda
    python -m bench.embeddings run model.gguf --flags="--device cpu" --llama-server PATH

The contenders take turns in each round, and each figure is the median of the rounds. A client
reads a reply whole, but parses it only after the clock has stopped.
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import functools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.serving import free_port, request, serving

# Layers, width and heads.
SHAPES = {"minilm": (6, 384, 12), "base": (12, 768, 12), "large": (24, 1024, 16)}
VOCAB = 30522
SPECIAL = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]"}
SYLLABLES = [consonant + vowel for consonant in "bcdfghklmnprstvz" for vowel in "aeiou"]

Run = Callable[[list[str]], Callable[[], np.ndarray]]  # The result gives the vectors.


@functools.cache
def words() -> list[str]:
    rng = random.Random(1)
    found = {"".join(rng.choices(SYLLABLES, k=rng.randint(2, 4))) for _ in range(2 * VOCAB)}
    return rng.sample(sorted(found), VOCAB)


def make_model(folder: Path, shape: str) -> None:
    """BERT on random weights in f16, with a token for each of words()."""
    import torch
    import transformers

    layers, width, heads = SHAPES[shape]
    torch.manual_seed(1)
    config = transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        intermediate_size=4 * width,
    )
    transformers.BertModel(config).half().save_pretrained(folder)
    vocab = {SPECIAL.get(index, word): index for index, word in enumerate(words())}
    transformers.BertTokenizer(vocab=vocab, model_max_length=512).save_pretrained(folder)


def make_texts(count: int, longest: int, port: int) -> list[str]:
    """From queries to passages: their tokens are log-uniform, from 8 to `longest`."""
    rng = random.Random(2)
    texts = []
    for _ in range(count):
        tokens = round(8 * (longest / 8) ** rng.random()) - 2
        body = {"content": " ".join(rng.choices(words()[104:], k=tokens))}
        ids = json.loads(request(port, "/tokenize", body, 60)[1])["tokens"][:tokens]
        texts.append(json.loads(request(port, "/detokenize", {"tokens": ids}, 60)[1])["content"])
    return texts


def vectors_in(replies: list[bytes]) -> np.ndarray:
    found = [item["embedding"] for reply in replies for item in json.loads(reply)["data"]]
    if isinstance(found[0], str):
        found = [np.frombuffer(base64.b64decode(text), "<f4") for text in found]
    return np.array(found)


def over_http(port: int, clients: int, batch: int, encoding: str) -> Run:
    def post(texts: list[str]) -> bytes:
        body = {"input": texts, "encoding_format": encoding}
        status, reply = request(port, "/v1/embeddings", body, 600)
        if status != 200:
            raise RuntimeError(reply.decode())
        return reply

    def run(texts: list[str]) -> Callable[[], np.ndarray]:
        with ThreadPoolExecutor(clients) as pool:
            batches = [texts[first : first + batch] for first in range(0, len(texts), batch)]
            return functools.partial(vectors_in, list(pool.map(post, batches)))

    return run


def in_process(model: Path, device: str, batch: int) -> Iterator[tuple[str, Run]]:
    """With the same batches as a client's, and also with all texts, which it sorts by length."""
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(str(model), device=device)
    encoder = encoder.float() if device == "cpu" else encoder.half()

    def run(call: int, size: int, texts: list[str]) -> Callable[[], np.ndarray]:
        parts = [
            encoder.encode(texts[first : first + call], batch_size=size, normalize_embeddings=True)
            for first in range(0, len(texts), call)
        ]
        return lambda: np.concatenate(parts)

    for call, label in (batch, f"calls of {batch}"), (1 << 30, "one call"):
        for size in 32, 128:
            yield f"sentence-transformers, {label}, by {size}", functools.partial(run, call, size)


def compare(runs: dict[str, Run], texts: list[str], tokens: int, rounds: int) -> None:
    vectors = {name: run(texts)() for name, run in runs.items()}  # This also warms them up.
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run(texts)
            seconds[name].append(time.perf_counter() - start)
    print(f"{len(texts)} inputs, {tokens} tokens\n")
    print("| Contender | Inputs/s | Tokens/s | Lowest cosine to the first |")
    print("| --- | ---: | ---: | ---: |")
    for name, times in seconds.items():
        took = statistics.median(times)
        cosine = (vectors[name] * next(iter(vectors.values()))).sum(axis=1).min()
        print(f"| {name} | {len(texts) / took:,.0f} | {tokens / took:,.0f} | {cosine:.5f} |")


def measure(args: argparse.Namespace) -> None:
    commands = {"tessera": f"{args.tessera} serve {args.flags}"}
    if args.llama_server:
        commands["llama-server"] = f"{args.llama_server} --embedding {args.llama_flags}"
    runs: dict[str, Run] = {}
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ports = {name: free_port() for name in commands}
        for name, port in ports.items():
            command = commands[name] + " -m {model} --port {port}"
            stack.enter_context(serving(command, args.model, port, logs / name, 600))
            for clients in args.clients:
                for encoding in args.encodings:
                    label = f"{name}, {clients} at once, {encoding}"
                    runs[label] = over_http(port, clients, args.batch, encoding)
        if args.sentence_transformers:
            runs |= in_process(args.model, args.sentence_transformers, args.batch)
        texts = make_texts(args.inputs, args.longest, ports["tessera"])
        counted = request(ports["tessera"], "/tokenize", {"content": " ".join(texts)}, 60)[1]
        compare(runs, texts, len(json.loads(counted)["tokens"]) + 2 * len(texts), args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    make = commands.add_parser("make")
    make.add_argument("folder", type=Path)
    make.add_argument("--shape", choices=SHAPES, default="large")
    make.set_defaults(action=lambda args: make_model(args.folder, args.shape))
    run = commands.add_parser("run")
    run.add_argument("model", type=Path)
    run.add_argument("--tessera", default="build/tessera")
    run.add_argument("--flags", default="")
    run.add_argument("--llama-server", metavar="PATH")
    run.add_argument("--llama-flags", default="")
    run.add_argument("--sentence-transformers", metavar="DEVICE")
    run.add_argument("--inputs", type=int, default=2048)
    run.add_argument("--longest", type=int, default=512, help="tokens in an input")
    run.add_argument("--batch", type=int, default=128, help="inputs in a request")
    run.add_argument("--clients", type=int, nargs="+", default=[1, 4])
    run.add_argument("--encodings", nargs="+", default=["base64", "float"])
    run.add_argument("--rounds", type=int, default=3)
    run.set_defaults(action=measure)
    args = parser.parse_args()
    args.action(args)


if __name__ == "__main__":
    main()
