"""POST /v1/completions."""

import math
from itertools import accumulate

import pytest
from harness import COMPLETIONS, PROMPT, counts, finish, parts, settled, text

pytestmark = pytest.mark.completions

both_modes = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def greedy(server):
    """Twelve words, one token each, that the model writes after PROMPT."""
    return text(settled(lambda: server.complete(**server.plain(12))))


def test_string_prompt_and_usage(server):
    tokens = server.tokenize(PROMPT, add_special=True)
    reply = server.complete(**server.plain(7))
    assert counts(reply) == (len(tokens), 7)
    assert finish(reply) == "length"
    assert text(reply).count(" ") == 7, "a token's leading space was lost"
    server.assert_greedy(tokens, text(reply))  # the same prompt, given as token ids


@pytest.mark.parametrize("form", ["strings", "token_arrays"])
def test_batch_of_prompts(server, form):
    strings = [PROMPT, "Seven", "import os\nimport"]
    arrays = [server.tokenize(string, add_special=True) for string in strings]
    reply = server.complete(strings if form == "strings" else arrays, **server.plain(6))
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    for index, tokens in enumerate(arrays):
        server.assert_greedy(tokens, text(reply, index))
    assert counts(reply) == (sum(map(len, arrays)), 18)


def test_n_samples_independently_and_bills_the_prompt_once(server):
    reply = server.complete(server.filler(10, "n"), **server.plain(24, n=3, temperature=2, seed=5))
    assert len({text(reply, index) for index in range(3)}) == 3
    assert counts(reply) == (10, 72)


@both_modes
def test_stop_string_that_starts_and_ends_inside_tokens(server, greedy, stream):
    starts = [at for at, character in enumerate(greedy) if character == " "]
    stop = greedy[starts[4] + 1 : starts[6] + 1]
    reply = server.complete(**server.plain(12, stop=[stop], stream=stream))
    assert (text(reply), finish(reply)) == (greedy[: greedy.index(stop)], "stop")


def test_stop_may_be_a_bare_string(server):
    reply = server.complete(**server.plain(12, stop=" "))
    assert (text(reply), finish(reply)) == ("", "stop")


def test_text_held_for_a_stop_that_never_completes_is_released(server, greedy):
    chunks = server.complete(**server.plain(12, stop=[greedy[-7:] + "#"], stream=True))
    assert (text(chunks), finish(chunks)) == (greedy, "length")


def test_stop_string_in_the_prompt_does_not_count(server, greedy):
    reply = server.complete(**server.plain(12, stop=["harbour", PROMPT[-5:] + greedy[:3]]))
    assert (text(reply), finish(reply)) == (greedy, "length")


def test_end_of_sequence_and_ignore_eos(server):
    reply = server.complete(**server.only([server.model.eos], 9))
    assert (text(reply), finish(reply)) == ("", "stop")
    reply = server.complete(**server.only([server.model.eos], 9, ignore_eos=True))
    assert (counts(reply)[1], finish(reply)) == (9, "length")


@both_modes
def test_echo(server, greedy, stream):
    assert text(server.complete(**server.plain(12, echo=True, stream=stream))) == PROMPT + greedy


def test_logprobs_have_the_completions_layout(server):
    reply = server.complete(**server.plain(5, logprobs=3))
    scores = parts(reply)[0]["logprobs"]
    assert {"tokens", "token_logprobs", "top_logprobs", "text_offset"} <= set(scores)
    assert len(scores["tokens"]) == 5 and "".join(scores["tokens"]) == text(reply)
    offsets = [offset - scores["text_offset"][0] for offset in scores["text_offset"]]
    assert offsets == [0, *accumulate(map(len, scores["tokens"][:-1]))]
    rows = zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    for token, score, top in rows:
        assert score <= 0 and top[token] == pytest.approx(score) and len(top) <= 4
        assert sum(map(math.exp, top.values())) <= 1.001


def test_echo_with_logprobs_scores_the_prompt(server):
    """How lm-evaluation-harness asks for a log-likelihood."""
    prompt = server.filler(20, "score")
    reply = server.complete(prompt, max_tokens=1, temperature=0, echo=True, logprobs=1)
    scores = parts(reply)[0]["logprobs"]
    assert len(scores.get("token_logprobs", [])) == 21, "one score for each token, prompt included"
    assert scores["token_logprobs"][0] is None
    for at in (1, 9, 19):  # the best score at a position is the one that generating there gives
        step = server.complete(prompt[:at], max_tokens=1, temperature=0, logprobs=1)
        (best,) = parts(step)[0]["logprobs"]["token_logprobs"]
        assert max(scores["top_logprobs"][at].values()) == pytest.approx(best, abs=0.1)
        assert scores["token_logprobs"][at] <= best + 0.1


def test_max_tokens_zero_generates_nothing(server):
    reply = server.complete(**server.plain(0))
    assert (text(reply), counts(reply)[1], finish(reply)) == ("", 0, "length")


def test_seed(server):
    def sample(**seed):
        return text(server.complete(**server.plain(16, temperature=2, **seed)))

    assert settled(lambda: sample(seed=0)) == sample(seed=0) != sample(seed=1)
    assert len({sample() for _ in range(3)}) > 1, "unseeded requests repeat each other"


def test_logit_bias_forces_and_bans(server, greedy):
    for word, token in list(server.words.items())[:2]:
        assert text(server.complete(**server.only([token], 3, temperature=1))) == word * 3
    fields = server.plain(12)
    fields["logit_bias"][str(server.tokens_of(greedy)[0])] = -100
    assert greedy.split()[0] not in text(server.complete(**fields)).split()


def test_top_p_narrows_and_frequency_penalty_spreads(server, greedy):
    assert text(server.complete(**server.plain(12, temperature=1, top_p=1e-6))) == greedy
    four = list(server.words.values())[:4]
    reply = server.complete(**server.only(four, 60, frequency_penalty=2))
    assert min(map(server.tokens_of(text(reply)).count, four)) >= 5


def test_stream_equals_whole_reply(server, greedy):
    chunks = server.complete(**server.plain(12, stream=True))
    assert (text(chunks), finish(chunks)) == (greedy, "length")
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_include_usage_adds_one_chunk_without_choices(server):
    fields = server.plain(5, stream=True, stream_options={"include_usage": True})
    *chunks, last = server.complete(server.filler(9, "usage"), **fields)
    assert last["choices"] == [] and counts(last) == (9, 5)
    assert not any(chunk.get("usage") for chunk in chunks)


def test_character_split_across_tokens_survives_streaming(server):
    chunks = server.complete(**server.spelling(COMPLETIONS), stream=True)
    assert text(chunks) == server.split_character[0]


def test_max_tokens_defaults_to_16(small_pool):
    fields = small_pool.plain(None)
    del fields["max_tokens"]
    assert counts(small_pool.complete(**fields))[1] == 16
