"""POST /v1/chat/completions."""

import math

import pytest
from harness import HELLO, counts, finish, parts, settled, text

pytestmark = pytest.mark.chat


@pytest.fixture
def greedy(server):
    return settled(lambda: server.chat(**server.plain(12)))


def test_reply_and_max_completion_tokens(server):
    fields = server.plain(None, max_completion_tokens=5)
    del fields["max_tokens"]
    reply = server.chat(**fields)
    assert (len(text(reply).split()), finish(reply)) == (5, "length")
    prompt_tokens, completion_tokens = counts(reply)
    assert prompt_tokens > len(server.tokenize(HELLO[0]["content"])) and completion_tokens == 5
    assert reply["id"] != server.chat(**fields)["id"]


def test_stream_equals_whole_reply(server, greedy):
    chunks = server.chat(**server.plain(12, stream=True))
    assert (text(chunks), finish(chunks)) == (text(greedy), "length")
    assert parts(chunks)[0]["delta"]["role"] == "assistant"
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert all(chunk["choices"] and not chunk.get("usage") for chunk in chunks)


def test_include_usage_adds_one_chunk_without_choices(server, greedy):
    fields = server.plain(12, stream=True, stream_options={"include_usage": True})
    *chunks, last = server.chat(**fields)
    assert last["choices"] == [] and counts(last) == counts(greedy)
    assert not any(chunk.get("usage") for chunk in chunks)


def test_content_parts(server, greedy):
    def ask(*texts):
        content = [{"type": "text", "text": part} for part in texts]
        return server.chat([{"role": "user", "content": content}], **server.plain(12))

    one = ask(HELLO[0]["content"])
    assert (text(one), counts(one)) == (text(greedy), counts(greedy))
    assert counts(ask(HELLO[0]["content"], "and " * 20))[0] >= counts(greedy)[0] + 20


def test_developer_role_acts_as_system(server):
    def ask(role):
        return server.chat([{"role": role, "content": "Be brief."}, *HELLO], **server.plain(8))

    system, developer = settled(lambda: ask("system")), ask("developer")
    assert (text(developer), counts(developer)) == (text(system), counts(system))


def test_stop_string(server, greedy):
    whole = text(greedy)
    stop = whole[len(whole) // 2 :][:7]
    for stream in (False, True):
        reply = server.chat(**server.plain(12, stop=["#", stop], stream=stream))
        assert (text(reply).strip(), finish(reply)) == (whole[: whole.index(stop)].strip(), "stop")


def test_logprobs(server):
    for stream in (False, True):
        reply = server.chat(**server.plain(6, logprobs=True, top_logprobs=4, stream=stream))
        rows = [row for c in parts(reply) for row in (c.get("logprobs") or {}).get("content") or []]
        assert [row["token"].strip() for row in rows] == text(reply).split()
        for row in rows:
            top = [entry["logprob"] for entry in row["top_logprobs"]]
            assert len(top) == 4 and top == sorted(top, reverse=True)
            assert row["logprob"] <= top[0] <= 0 and sum(map(math.exp, top)) <= 1.001
            assert bytes(row["bytes"]).decode() == row["token"]


def test_n_choices_in_one_stream(server):
    chunks = server.chat(**server.plain(6, n=2, temperature=1, stream=True))
    for index in range(2):
        assert parts(chunks, index)[0]["delta"]["role"] == "assistant"
        assert (len(text(chunks, index).split()), finish(chunks, index)) == (6, "length")


def test_invalid_utf8_from_the_model_is_replaced(server):
    _, (_, continuation_byte) = server.split_character
    for stream in (False, True):
        reply = server.chat(**server.only([continuation_byte], 4, stream=stream))
        assert (set(text(reply)), finish(reply)) == ({"\ufffd"}, "length")


@pytest.mark.tools
def test_unfinished_reasoning_stays_out_of_content(agent):
    opening = agent.model.vocab.index("<think>")
    fields = agent.only([opening], 5, chat_template_kwargs={"enable_thinking": True})
    message = parts(agent.chat(**fields))[0]["message"]
    assert message.get("reasoning_content") and not message["content"]
    chunks = agent.chat(**fields, stream=True)
    assert text(chunks) and not any(choice["delta"].get("content") for choice in parts(chunks))


@pytest.mark.real_model
def test_answers_and_ends_its_turn(real):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = real.chat(question, temperature=0, max_tokens=300)
    assert "Paris" in text(reply) and "<|" not in text(reply) and finish(reply) == "stop"


@pytest.mark.real_model
def test_uses_earlier_turns(real):
    history = [
        {"role": "user", "content": "My dog is called Biscuit."},
        {"role": "assistant", "content": "Biscuit is a lovely name for a dog."},
        {"role": "user", "content": "What is my dog called?"},
    ]
    assert "Biscuit" in text(real.chat(history, temperature=0, max_tokens=100))


@pytest.mark.real_model
def test_continues_a_sequence(real):
    reply = real.complete("Monday, Tuesday, Wednesday, Thursday,", temperature=0, max_tokens=4)
    assert text(reply).startswith(" Friday")
