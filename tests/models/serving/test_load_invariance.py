"""Other requests, pre-emption, -ub, the prefix cache, drafts and a layer split change no bit."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from logprobs import TINY_VOCAB, continue_from, decode, ids_by_name, score

TOKENS = 135  # A reply takes two or three more pages, and admission keeps only one for it.
# With -ub 50, two prompts end in a chunk of one token. One is a single token.
LENGTHS = [1, 33, 60, 61, 62, 63, 64, 65, 125, 126, 190, 257]
PROMPTS = [np.random.RandomState(n).randint(3, 256, size=n).tolist() for n in LENGTHS]
# More sequences run at once than the largest exact bucket holds, and their replies overflow.
CROWDED = ("-c", 1536, "-np", len(PROMPTS), "-ub", 50, "--draft-min", 3, "--draft-max", 3)

FAMILIES = [
    "tiny-llama",
    "tiny-qwen3moe",
    "tiny-gemma4",
    "tiny-qwen35",
    "tiny-qwen35moe",
    "tiny-qwen4exp",
]
CASES = [
    *((preset, cache) for preset in FAMILIES for cache in ("f16", "q8_0")),
    ("tiny-quants", "f16"),
    (FAMILIES[0], "q4_0"),
    (FAMILIES[0], "bf16"),
    ("tiny-gemma4-12b", "f16"),
    ("tiny-deepseek4", "f16"),  # Its cache is always f16.
    ("tiny-deepseek4-q2", "f16"),
    ("tiny-gpt-oss", "f16"),
    ("tiny-glm4moe-lite", "f16"),
    ("tiny-lfm2moe", "f16"),
    ("tiny-nemotron", "f16"),
]


def replies(server, cache_prompt, tokens=TOKENS):
    """The logprobs of each reply's first TOKENS. It is one request for all prompts, so that they
    arrive together however fast the server is."""
    body = {"prompt": PROMPTS, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    response = server.post("/v1/completions", {**body, "logprobs": 3, "cache_prompt": cache_prompt})
    return [
        {key: values[:TOKENS] for key, values in choice["logprobs"].items()}
        for choice in response["choices"]
    ]


def wavering(server):
    """Random runs of two tokens, so that lookup always drafts and is often wrong."""
    body = {"prompt": PROMPTS[-3:], "max_tokens": 70, "logprobs": 3, "logit_bias": {7: 100, 8: 100}}
    body |= {"temperature": 2, "top_p": 1, "min_p": 0, "seed": 1, "cache_prompt": False}
    response = server.post("/v1/completions", body)
    return [choice["logprobs"] for choice in response["choices"]], response["timings"]


def preemptions(server):
    return int(re.search(r"^tessera_preemptions_total (\d+)", server.get("/metrics"), re.M)[1])


@pytest.mark.parametrize(("preset", "cache"), CASES)
def test_a_reply_has_the_same_bits_however_it_is_batched(
    preset, cache, target, synth_model, start_server
):
    if target.kernels == "scalar" and (preset, cache) != CASES[0]:
        pytest.skip("the scalar kernels are slow")
    model = synth_model(preset)
    flags = ("--kernels", target.kernels, "-ctk", cache, "-ctv", cache, "-t", 1)
    whole = ("--device", target.device)
    split = ("--device", f"{target.device},{target.device}", "-sm", "layer", "-ts", "1,1")

    idle = start_server(model, *flags, *whole, "-c", 2048, "-np", 1, "--spec-type", "none")
    alone, scores = replies(idle, cache_prompt=False), score(idle, PROMPTS[-1])
    hit, cached = continue_from(idle, PROMPTS[-1], 8)
    assert cached > 0 and hit == decode(idle, PROMPTS[-1], 8)

    # To start few servers, each family is split with one of its cache types.
    crowded = start_server(model, *flags, *(split if cache == "f16" else whole), *CROWDED)
    # Without the cache, a pre-empted sequence replays all that it has generated.
    assert replies(crowded, cache_prompt=False) == alone
    replayed = preemptions(crowded)
    with ThreadPoolExecutor(1) as pool:
        scored = pool.submit(score, crowded, PROMPTS[-1])
        assert replies(crowded, cache_prompt=True) == alone
        assert scored.result() == scores
    if preemptions(crowded) == replayed:  # Drafts let some replies end before the pages ran out.
        assert replies(crowded, cache_prompt=True, tokens=3 * TOKENS) == alone
    assert preemptions(crowded) > replayed > 0
    drafted, timings = wavering(crowded)
    assert drafted == wavering(idle)[0]
    assert timings["draft_n"] > timings["draft_n_accepted"] > 10


@pytest.mark.parametrize("preset", ["tiny-qwen35moe-mtp", "tiny-gemma4", "tiny-deepseek4-mtp"])
def test_so_it_has_under_a_tensor_split(preset, targets, synth_model, start_server):
    flags = ("--device", f"{targets[0].device},{targets[0].device}", "-sm", "tensor", "-t", 1)
    idle = start_server(synth_model(preset), *flags, "-c", 2048, "-np", 1, "--spec-type", "none")
    crowded = start_server(synth_model(preset), *flags, *CROWDED, "--no-peer-copy")
    assert replies(crowded, cache_prompt=False) == replies(idle, cache_prompt=False)
    assert preemptions(crowded) > 0
    drafted, timings = wavering(crowded)
    assert drafted == wavering(idle)[0] and timings["draft_n_accepted"] > 10


@pytest.mark.parametrize("preset", ["tiny-llama", "tiny-qwen35"])
def test_invariant_keeps_the_bits_of_a_second_turn(preset, targets, synth_model, start_server):
    flags = ("--device", targets[0].device, "--kernels", "invariant", "-c", 2048, "-np", 1)
    server = start_server(synth_model(preset), *flags)
    first, _ = continue_from(server, PROMPTS[-2], 100)
    chat = PROMPTS[-2] + [ids_by_name(TINY_VOCAB)[name] for name in first.names] + PROMPTS[1]
    reply, cached = continue_from(server, chat, 8)
    assert cached == 128  # Of the first prompt, and nothing that was decoded.
    assert reply == decode(server, chat, 8)
