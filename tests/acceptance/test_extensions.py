"""What tessera offers beyond OpenAI's API, and the choices that it makes where that is silent."""

import json
import math
import socket
import time

import pytest
from harness import CHAT, COMPLETIONS, HELLO, Background, cached, counts, parts, refusal, text

TOOL = {"type": "function", "function": {"name": "ping", "parameters": {"type": "object"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def ask(server, path=COMPLETIONS, **fields):
    return server.post(path, server.body(path, **fields)).raise_for_status().json()


def metrics(server):
    rows = server.http.get("/metrics").raise_for_status().text.splitlines()
    return {name: float(value) for name, value in (r.split() for r in rows if r[0] != "#")}


def wait_for_metric(server, name, value):
    deadline = time.monotonic() + server.patience
    while metrics(server)[name] != value:
        assert time.monotonic() < deadline, f"{name} never became {value}"
        time.sleep(0.005)


def first_tokens(server, **fields):
    """The first tokens of 128 free samples, and the 20 likeliest tokens with their logprobs."""
    free = {"max_tokens": 1, "temperature": 1, "logit_bias": None, "seed": 1}
    free |= {"top_k": 0, "top_p": 1, "min_p": 0}
    choices = ask(server, **free | fields, n=128, logprobs=20)["choices"]
    top = list(choices[0]["logprobs"]["top_logprobs"][0].items())[:20]
    return {choice["logprobs"]["tokens"][0] for choice in choices}, top


@pytest.mark.completions
def test_top_k_keeps_the_k_likeliest(server):
    drawn, top = first_tokens(server, top_k=3)
    assert drawn == {token for token, _ in top[:3]}
    assert len(first_tokens(server, top_k=-1)[0]) > 3


@pytest.mark.completions
def test_min_p_cuts_relative_to_the_likeliest(server):
    _, top = first_tokens(server)
    last = max(range(1, 5), key=lambda i: top[i][1] - top[i + 1][1])  # Cut in the widest gap.
    cut = (top[last][1] + top[last + 1][1]) / 2
    drawn, _ = first_tokens(server, min_p=math.exp(cut - top[0][1]))
    assert len(drawn) > 1 and drawn <= {token for token, _ in top[: last + 1]}


@pytest.mark.completions
@pytest.mark.parametrize("name", ["repeat_penalty", "repetition_penalty"])
def test_repeat_penalty_keeps_a_token_from_coming_twice(server, name):
    words = text(ask(server, max_tokens=8, **{name: 3})).split()
    assert len(set(words)) == 8


@pytest.mark.completions
def test_cache_prompt_false_computes_the_whole_prompt(server):
    prompt = server.filler(300, "cache_prompt")
    fields = {"prompt": prompt, "logprobs": 2, "id_slot": 99}
    first = ask(server, **fields, cache_prompt=False)
    ask(server, **fields)
    assert cached(ask(server, **fields)) >= 256
    again = ask(server, **fields, cache_prompt=False)
    assert cached(again) == 0 and again["choices"] == first["choices"]


@pytest.mark.completions
def test_equal_prompts_in_one_batch_are_sampled_apart(server):
    reply = server.complete(["Twins"] * 3, **server.plain(24, temperature=2))
    assert len({text(reply, index) for index in range(3)}) == 3


@pytest.mark.completions
def test_token_that_is_not_utf8_is_named_by_its_bytes(server):
    character, (first, _) = server.split_character
    scores = parts(server.complete(**server.only([first], 1, logprobs=0)))[0]["logprobs"]
    assert scores["tokens"] == [f"bytes:\\x{character.encode()[0]:02x}"]


@pytest.mark.completions
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_text_offsets_count_characters_from_the_start_of_the_prompt(server, stream):
    reply = server.complete(
        "naïve 東京 it is", **server.plain(3, echo=True, logprobs=0, stream=stream)
    )
    rows = [
        row
        for choice in parts(reply)
        for row in zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    ]
    for token, offset in rows[-5:]:
        assert text(reply)[offset:].startswith(token)


@pytest.mark.completions
def test_prompt_can_be_scored_without_generating(server):
    reply = server.complete(server.filler(70, "only"), max_tokens=0, echo=True, logprobs=0, n=2)
    for choice in reply["choices"]:
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert first is None and len(scores) == 69 and max(scores) < 0


@pytest.mark.completions
def test_stream_has_one_event_for_each_token(server):
    chunks = server.complete(**server.plain(9, stream=True))
    assert [len(text(chunk).split()) for chunk in chunks] == [1] * 9


@pytest.mark.completions
def test_empty_prompt_starts_a_new_document(server):
    assert counts(server.complete("", **server.plain(2))) == (1, 2)


@pytest.mark.chat
def test_control_token_in_a_message_is_plain_text(server):
    def prompt_tokens(content):
        return counts(server.chat([{"role": "user", "content": content}], **server.plain(1)))[0]

    spelling = server.model.vocab[server.model.eos]
    assert server.tokenize(spelling) == [server.model.eos]
    as_text = server.tokenize(f"a{spelling}a", parse_special=False)
    assert server.model.eos not in as_text and len(as_text) > 3
    assert prompt_tokens(f"a{spelling}a") - prompt_tokens("a") == len(as_text) - 1


@pytest.mark.chat
def test_template_gets_its_variables_and_tools(agent):
    def prompt_tokens(**fields):
        return counts(ask(agent, CHAT, **fields))[0]

    plain = prompt_tokens()
    assert prompt_tokens(chat_template_kwargs={"enable_thinking": False}) > plain
    assert prompt_tokens(add_generation_prompt=False) < plain
    assert prompt_tokens(tools=[TOOL], tool_choice="none") > plain + 20


@pytest.mark.errors
def test_refusal_names_the_field(server):
    cases = [
        (CHAT, "tools", {"tools": [TOOL]}),
        (CHAT, "tool_choice", {"tools": [TOOL], "tool_choice": "always"}),
        (CHAT, "functions", {"functions": [TOOL["function"]]}),
        (CHAT, "response_format.type", {"response_format": {"type": "yaml"}}),
        (CHAT, "reasoning_effort", {"reasoning_effort": "utmost"}),
        (CHAT, "modalities", {"modalities": ["text", "audio"]}),
        (CHAT, "messages[0].content[0].type", {"messages": [{"role": "user", "content": [IMAGE]}]}),
        (CHAT, "messages[1].role", {"messages": [*HELLO, {"role": "wizard", "content": ""}]}),
        (CHAT, "top_logprobs", {"top_logprobs": 3}),
        (CHAT, "top_logprobs", {"logprobs": True, "top_logprobs": 21}),
        (CHAT, "chat_template_kwargs", {"chat_template_kwargs": []}),
        (CHAT, "stream_options.include_usage", {"stream_options": {"include_usage": 1}}),
        (COMPLETIONS, "suffix", {"suffix": "end"}),
        (COMPLETIONS, "best_of", {"best_of": 2}),
        (COMPLETIONS, "grammar", {"grammar": "root ::= missing"}),
        (COMPLETIONS, "n", {"n": 129}),
        (COMPLETIONS, "prompt", {"prompt": ["a"] * 17, "n": 128}),
        (COMPLETIONS, "prompt", {"prompt": [[5], []]}),
        (COMPLETIONS, "echo", {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20}),
        (COMPLETIONS, "stop", {"stop": ["a"] * 65}),
        (COMPLETIONS, "stop", {"stop": "a" * 1025}),
        (COMPLETIONS, "logit_bias", {"logit_bias": {"5x": 1}}),
        (COMPLETIONS, "logit_bias", {"logit_bias": {"5": 101}}),
        (COMPLETIONS, "top_k", {"top_k": 1.5}),
        (COMPLETIONS, "min_p", {"min_p": 2}),
        (COMPLETIONS, "repeat_penalty", {"repeat_penalty": 0}),
    ]
    for path, param, fields in cases:
        error = refusal(server.post(path, server.body(path, **fields)))
        assert error["param"] == param and param in error["message"], fields


@pytest.mark.errors
def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "stop": [""]}
    assert counts(ask(server, CHAT, **idle, modalities=["text"], max_tokens=2.0))[1] == 2
    assert counts(ask(server, suffix="", best_of=1, seed=2**64 - 1, top_k=2**40))[1] == 2


@pytest.mark.errors
def test_body_over_the_limit_is_413_however_it_is_sent(server):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\n".encode()
    over = (16 << 20) + 1
    for rest in (
        b"Content-Length: %d\r\n\r\n" % over,
        b"Content-Length: %d\r\nExpect: 100-continue\r\n\r\n" % over,
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (over, b" " * over),
    ):
        with server.connect() as connection:
            connection.sendall(head + rest)
            assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 413"


@pytest.mark.service
def test_bare_curl_may_call_a_large_body_a_form(server):
    body = json.dumps(server.body(COMPLETIONS, user="u&=%" * 10_000)).encode()
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.post(COMPLETIONS, body, **form).status_code == 200


@pytest.mark.service
def test_model_can_be_retrieved_by_any_name(server):
    assert server.sdk.models.retrieve("owner/name").id == server.name


@pytest.mark.service
def test_metrics_count_tiles_and_cached_tokens(server):
    prompt = server.filler(600, "tiles")
    before = metrics(server)
    replies = [server.complete(prompt, **server.plain(2)) for _ in range(2)]
    grown = {name: value - before.get(name, 0) for name, value in metrics(server).items()}
    assert grown["tessera_prompt_tokens_cached_total"] == sum(map(cached, replies)) > 0
    assert grown["tessera_prompt_tokens_computed_total"] == 1200 - sum(map(cached, replies))
    visited = grown["tessera_attention_tiles_visited_total"]
    skipped = grown["tessera_attention_tiles_skipped_total"]
    if 0 < server.model.window <= 128:  # Most of the past is skipped, as well as the future.
        assert skipped > visited > 0
    else:
        assert visited > skipped > 0
    assert grown['tessera_http_responses_total{route="/v1/completions",status="200"}'] == 2


@pytest.mark.concurrency
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_queued_clients_that_leave_are_forgotten(two_slots, stream):
    server = two_slots
    long = server.body(COMPLETIONS, max_tokens=server.long, n=128, stream=stream)
    with Background(server, server.long), server.send(COMPLETIONS, long):
        crowd = [server.send(COMPLETIONS, long | {"n": 1}) for _ in range(100)]
        deadline = time.monotonic() + server.patience
        while metrics(server)["tessera_sequences_queued"] < 200:
            assert time.monotonic() < deadline
        assert server.http.get("/health").status_code == 200
        generated = metrics(server)["tessera_generated_tokens_total"]
        for connection in crowd:
            connection.close()
    for name in ("tessera_sequences_queued", "tessera_sequences_running", "tessera_kv_pages_used"):
        wait_for_metric(server, name, 0)
    assert metrics(server)["tessera_generated_tokens_total"] - generated < 10 * server.long
