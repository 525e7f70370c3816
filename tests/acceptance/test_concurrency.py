"""Scheduling, the shared KV pool, cancellation and shutdown.

Nothing here has a deadline but --patience: a stream that runs beside the request under test
serves as the clock, and a test that depends on a race may try again.
"""

import signal
import time
from functools import partial
from itertools import pairwise

import pytest
from harness import COMPLETIONS, Background, cached, counts, finish, refusal, text, together

pytestmark = pytest.mark.concurrency


def test_greedy_output_under_load_equals_solo_output(server):
    ending = server.filler(2, "ending")  # so that only earlier context tells the prompts apart
    prompts = [server.filler(length, length) + ending for length in (3, 40, 170, 600)]
    replies = together([partial(server.complete, p, **server.plain(48)) for p in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        server.assert_greedy(prompt, text(reply))


def test_more_requests_than_slots_each_get_their_own_reply(server):
    words = list(server.words.items())
    orders = [(*words[i % len(words)], 10 + i) for i in range(6 * server.slots)]
    jobs = [
        partial(server.complete, **server.only([token], count, stream=count % 2 == 0))
        for _, token, count in orders
    ]
    assert list(map(text, together(jobs))) == [word * count for word, _, count in orders]


def test_repeated_prefix_is_served_from_cache(server):
    prefix = server.filler(600, "prefix")
    assert cached(server.complete(prefix + server.filler(20, "a"), **server.plain(4))) < 64
    prompt = prefix + server.filler(20, "b")
    reply = server.complete(prompt, **server.plain(16))
    assert 512 <= cached(reply) < 620 and counts(reply) == (620, 16)
    server.assert_greedy(prompt, text(reply))


def test_one_request_may_use_the_whole_pool_and_no_more(small_pool):
    server, window = small_pool, small_pool.window
    prompt = server.filler(window - 40, "whole")
    assert counts(server.complete(prompt, **server.plain(32))) == (window - 40, 32)
    response = server.post(COMPLETIONS, server.body(COMPLETIONS, prompt=prompt, max_tokens=500))
    if response.status_code == 200:  # cut short or refused: both are honest
        assert finish(response.json()) == "length" and 39 <= counts(response.json())[1] <= 41
    else:
        assert refusal(response)["code"] == "context_length_exceeded"


def test_oversubscribed_pool_finishes_every_request(small_pool):
    server = small_pool
    prompts = [server.filler(200, f"crowd {i}") for i in range(6)]  # any three overflow the pool
    replies = together([partial(server.complete, p, **server.plain(250)) for p in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        assert (counts(reply), finish(reply)) == ((200, 250), "length")
        server.assert_greedy(prompt, text(reply))


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_disconnect_frees_the_slot(two_slots, stream):
    """The abandoned request would outlast the clock, so only its slot can serve the probe."""
    server = two_slots
    abandoned = server.body(COMPLETIONS, prompt="Gone", max_tokens=server.long, stream=stream)
    for _ in range(3):
        with Background(server, server.long // 2) as clock:
            with server.send(COMPLETIONS, abandoned):
                clock.advance(100)
            if clock.outlasts(partial(server.complete, "Probe", **server.plain(64))):
                return
    pytest.fail(f"the slot stayed taken while another request wrote {server.long // 2} tokens")


def test_decoder_keeps_streaming_during_a_long_prefill(two_slots):
    server = two_slots
    for attempt in range(3):
        prompt = server.filler(server.long, f"prefill {attempt}")
        body = server.body(COMPLETIONS, prompt=prompt, max_tokens=1)
        with Background(server, server.long) as decoder:
            start = time.monotonic()
            server.post(COMPLETIONS, body).raise_for_status()
            end = time.monotonic()
        moments = [start, *(at for at in decoder.arrivals if start < at < end), end]
        silence = max(later - earlier for earlier, later in pairwise(moments))
        if silence < max((end - start) / 2, 0.05):
            return
    pytest.fail(f"the decoder was silent for {silence:.2f} s of a {end - start:.2f} s prefill")


def test_health_and_metrics_answer_while_every_slot_is_busy(two_slots):
    server = two_slots
    with Background(server, server.long) as first, Background(server, server.long, "B") as second:
        for path in ("/health", "/metrics", "/v1/models"):
            assert server.http.get(path).status_code == 200
        assert server.tokenize("still here")
        assert not (first.ended.is_set() or second.ended.is_set())


def test_sigterm_lets_running_requests_finish(launch):
    server = launch(ctx=2048, slots=2)
    with Background(server, 900) as running:
        server.process.child.send_signal(signal.SIGTERM)
        chunks = running.chunks()
    assert (len(text(chunks).split()), finish(chunks)) == (900, "length")
    assert server.process.child.wait(server.patience) == 0
