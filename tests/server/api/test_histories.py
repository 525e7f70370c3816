"""Histories as agents resend them, and replies that a client has begun."""

import json
from pathlib import Path

import pytest

from tests.server.api.test_dialects import (
    ASK,
    CHAT,
    MESSAGES,
    RESPONSES,
    SHOWS_ALL,
    seen_by_template,
)

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
NOTE = '[A part of type "image_url" is left out: this model reads only text.]'
LONG = 123456789012345678901234567890


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ids, arguments="{}"):
    calls = [{"id": id_, "function": {"name": "f", "arguments": arguments}} for id_ in ids]
    return say("assistant", None, tool_calls=calls)


def result(id_, content):
    return say("tool", content, tool_call_id=id_)


def body_of(path, history):
    return {"input" if path == RESPONSES else "messages": history}


def seen(puppet, path, *history):
    return seen_by_template(puppet, path, **body_of(path, history))["messages"]


def assert_prompt(puppet, path, history, text, **fields):
    """The prompt is `text`: it is as long and, where logprobs tell, it predicts the same."""
    expected = puppet.post("/v1/completions", prompt=text, max_tokens=1, logprobs=0, temperature=0)
    body = body_of(path, history) | {"max_tokens": 1, "temperature": 0} | fields
    if path != CHAT:
        usage = puppet.post(path, **body)["usage"]
        total = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        assert total == expected["usage"]["prompt_tokens"]
        return
    reply = puppet.post(path, **body, logprobs=True)
    assert reply["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    (score,) = expected["choices"][0]["logprobs"]["token_logprobs"]
    (token,) = reply["choices"][0]["logprobs"]["content"]
    assert token["logprob"] == pytest.approx(score, abs=1e-4)


def test_only_half_a_surrogate_pair_is_replaced(with_template):
    puppet = with_template(SHOWS_ALL)
    text = r"\ud83c|\udf89|\ud83c\ud83c\udf89|\\ud83c|\ud83c\n|\ud83c"
    body = '{"messages": [{"role": "user", "content": "' + text + '"}]}'
    message = puppet.http.post(CHAT, content=body).json()["error"]["message"]
    (message,) = json.loads(message[message.index("{") :])["messages"]
    assert message["content"] == "\ufffd|\ufffd|\ufffd🎉|\\ud83c|\ufffd\n|\ufffd"


def test_arguments_always_reach_the_template_as_an_object(with_template):
    puppet = with_template(SHOWS_ALL)
    numbers = {"id": LONG, "ids": [-LONG, 2**64 - 1, 2**53 + 1], "ratio": 1.5}
    for sent, shown in [
        (json.dumps(numbers), numbers),
        (numbers, numbers),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ('{"a": "\\ud83c"}', {"a": "\ufffd"}),
        ("", {}),
        (None, {}),
        ('{"a": "cut', {"invalid_arguments": '{"a": "cut'}),
        ("[1]", {"invalid_arguments": [1]}),
    ]:
        use = {"type": "tool_use", "id": "c", "name": "f", "input": sent}
        for path, item in [
            (CHAT, calling("c", arguments=sent)),
            (RESPONSES, {"type": "function_call", "call_id": "c", "name": "f", "arguments": sent}),
            (MESSAGES, say("assistant", [use])),
        ]:
            (call,) = seen(puppet, path, ASK, item)[1]["tool_calls"]
            assert repr(call["function"]["arguments"]) == repr(shown)


def test_null_content_is_empty_and_foreign_parts_are_passed_over(with_template):
    puppet = with_template(SHOWS_ALL)
    expected = [say("user", ""), say("assistant", ""), ASK]
    searched = [{"type": "server_tool_use", "id": "s"}, {"type": "redacted_thinking", "data": "x"}]
    for path in (CHAT, RESPONSES, MESSAGES):
        for content in (None, searched):
            assert seen(puppet, path, say("user", None), say("assistant", content), ASK) == expected
    assert seen(puppet, RESPONSES, {"type": "web_search_call", "id": "w"}, ASK) == [ASK]
    summary = say("assistant", [{"type": "compaction", "content": "So far."}])
    assert seen(puppet, MESSAGES, summary, ASK) == [say("assistant", "So far."), ASK]
    for content, text in [(None, ""), ({"ok": True}, '{"ok":true}'), ([1, 2], "[1,2]")]:
        assert seen(puppet, CHAT, result("c", content)) == [result("c", text)]


def test_an_image_is_refused_only_while_the_user_can_take_it_back(with_template):
    puppet = with_template(SHOWS_ALL)
    shown = say("user", [IMAGE])
    for path, answer in [
        (CHAT, result("c", [IMAGE])),
        (RESPONSES, {"type": "function_call_output", "call_id": "c", "output": [IMAGE]}),
        (MESSAGES, say("user", [{"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}])),
    ]:
        assert seen(puppet, path, answer, shown) == [result("c", NOTE), say("user", NOTE)]
        assert seen(puppet, path, shown, say("assistant", "No."), ASK)[0] == say("user", NOTE)
        error = puppet.post(path, 400, **body_of(path, [ASK, shown]), max_tokens=1)["error"]
        assert "only text is supported" in error["message"]


def test_a_failed_call_and_a_text_document_reach_the_model(with_template):
    document = {"type": "document", "source": {"type": "text", "data": "Gone."}}
    block = {"type": "tool_result", "tool_use_id": "c", "content": [document]}
    blocks = [block | {"is_error": False}, block | {"is_error": True}]
    expected = [result("c", "Gone."), result("c", "Error: Gone.")]
    assert seen(with_template(SHOWS_ALL), MESSAGES, say("user", blocks)) == expected


def refusing(condition):
    """A template that raises for a message `m` under `condition`, and else prints them all."""
    return (
        "{% for m in messages %}{{ raise_exception('No') if " + condition + " }}"
        "{{ m.role[0] }}{{ m.content }}{% for c in m.tool_calls or [] %}!{% endfor %};{% endfor %}"
    )


SYSTEM, ONE, TWO = say("system", "0"), say("user", "1"), say("user", "2")
ROUND = [calling("a", "b"), result("b", "B"), result("a", "A")]
REPAIRS = {
    "no user": (
        "'user' not in messages | map(attribute='role')",
        [SYSTEM, *ROUND],
        "s0;u;a!!;tB;tA;",
    ),
    "two systems": ("m.role == 'system' and not loop.first", [SYSTEM, SYSTEM, ONE], "s0\n0;u1;"),
    "two users": (
        "not loop.first and m.role == loop.previtem.role",
        [ONE, TWO],
        "u1\n2;",
    ),
    "ids": ("m.role == 'tool' and m.tool_call_id | length != 9", [ONE, *ROUND], "u1;a!!;tB;tA;"),
    "parallel calls": ("m.tool_calls | length > 1", [ONE, *ROUND], "u1;a!;tA;a!;tB;"),
    "interrupted": (
        "m.role == 'tool' and loop.nextitem.role == 'user'",
        [ONE, calling("a"), result("a", "A"), TWO],
        "u1;a!;tA;a...;u2;",
    ),
    "no tool role": (
        "m.role == 'tool'",
        [SYSTEM, ONE, calling("a"), result("a", "A")],
        "s0;u1;a!;uA;",
    ),
    "only a result": (
        "loop.first and m.content.startswith('<tool_response>')",
        [say("user", "<tool_response>1</tool_response>")],
        "u;u<tool_response>1</tool_response>;",
    ),
    "no system role": ("m.role == 'system'", [SYSTEM, ONE], "u0\n1;"),
}


@pytest.mark.parametrize(("condition", "history", "text"), REPAIRS.values(), ids=REPAIRS)
def test_a_history_is_rewritten_until_the_template_takes_it(
    with_template, condition, history, text
):
    assert_prompt(with_template(refusing(condition)), CHAT, history, text)


# Like Gemma 4's, it shows only the results that follow calls, and fails on an id that is unknown.
RESULTS_UNDER_CALLS = """
{%- set last = namespace(calls=none) -%}
{%- for m in messages -%}
  {%- if m.role != 'tool' -%}
    {%- set last.calls = m.tool_calls -%}
    {{- m.role[0] ~ m.content -}}
    {%- for c in m.tool_calls or [] %}!{{ c.function.name }}{% endfor %};
  {%- elif last.calls -%}
    {%- set call = last.calls | selectattr('id', 'eq', m.tool_call_id) | first -%}
    {{- call.function.name + '=' + m.content }};
  {%- endif -%}
{%- endfor -%}"""


def test_every_result_reaches_a_template_that_shows_them_under_calls(with_template):
    puppet = with_template(RESULTS_UNDER_CALLS)
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    both, only = (say("assistant", None, tool_calls=some) for some in (calls, calls[:1]))
    f, g, said = result("f", "F"), result("g", "G"), say("assistant", "x")
    legacy = say("assistant", None, function_call={"name": "f", "arguments": "{}"})
    for history, text in [
        ([both, g, f, TWO, TWO], "a!f!g;g=G;f=F;u2;u2;"),
        ([both, say("tool", "F"), say("tool", "G")], "a!f!g;f=F;g=G;"),
        ([both, result("other", "G"), f], "a!f!g;g=G;f=F;"),
        ([only, TWO, f], "a!f;f=F;u2;"),
        ([both, f, SYSTEM, g], "a!f!g;f=F;g=G;u0;"),
        ([only, said, f], "ax!f;f=F;"),
        ([only, TWO, said, f], "a!f;u2;ax;a!f;f=F;"),
        ([only, f, g], "a!f;f=F;a!unknown;unknown=G;"),
        ([result("f", "1")], "a!unknown;unknown=1;"),
        ([legacy, say("function", "F", name="f")], "a!f;f=F;"),
        ([said, {"role": "user"}], "ax;u;"),
    ]:
        assert_prompt(puppet, CHAT, [ONE, *history], "u1;" + text)


@pytest.mark.parametrize(
    ("shown", "text"),
    [
        ("true", "s0;u1;a;tA;"),
        ("m.role != 'system'", "u0\n1;a;tA;"),
        ("m.role != 'tool'", "s0;u1;a;uA;"),
        ("m.role in ['user', 'assistant']", "u0\n1;a;uA;"),
        ("loop.last", "usystem: 0\nuser: 1\nassistant: \ntool: A;"),
    ],
)
def test_no_message_is_left_out(with_template, shown, text):
    puppet = with_template(
        "{% for m in messages %}{{ m.role[0] ~ m.content ~ ';' if " + shown + " }}{% endfor %}"
    )
    assert_prompt(puppet, CHAT, [SYSTEM, ONE, calling("a"), result("a", "A")], text)


def test_a_template_that_shows_no_text_is_named(with_template):
    error = with_template("{{ messages | length }}").post(CHAT, 400, messages=[ASK])["error"]
    assert "leaves their text out" in error["message"]


def test_a_text_that_the_template_rewrites_is_not_taken_for_lost(with_template):
    puppet = with_template("{% for m in messages %}{{ m.content | upper | tojson }}{% endfor %}")
    assert_prompt(puppet, CHAT, [say("system", "a"), say("user", 'b"')], '"A""B\\""')


def test_a_call_that_the_client_ran_keeps_its_result(with_template):
    puppet = with_template(SHOWS_ALL)
    for name, key, answer, output, text in [
        ("local_shell", "action", "function_call_output", "ok", "ok"),
        ("apply_patch", "operation", "apply_patch_call_output", "ok", "ok"),
        ("computer", "action", "computer_call_output", IMAGE, NOTE),
    ]:
        call = {"type": f"{name}_call", "call_id": "c", key: {"a": 1}}
        asked, answered = seen(
            puppet, RESPONSES, call, {"type": answer, "call_id": "c", "output": output}
        )
        assert asked["tool_calls"][0]["function"] == {"name": name, "arguments": {"a": 1}}
        assert answered == result("c", text)


OPENING = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("template", ["acceptance/markup.jinja", "server/api/like_qwen38.jinja"])
def test_the_last_assistant_message_is_continued(start_puppet, template):
    puppet = start_puppet("--chat-template-file", Path(__file__).parents[2] / template)
    plain = [ASK, say("assistant", "It is")]
    text = OPENING + "<think>\n\n</think>\n\nIt is"
    for path in (CHAT, RESPONSES, MESSAGES):
        assert_prompt(puppet, path, plain, text)
    assert_prompt(puppet, CHAT, plain, text, add_generation_prompt=False)
    assert_prompt(puppet, CHAT, plain, text, continue_final_message=True)
    counted = puppet.post(MESSAGES + "/count_tokens", messages=plain)["input_tokens"]
    assert counted == puppet.post(CHAT, messages=plain, max_tokens=1)["usage"]["prompt_tokens"]

    thought = say("assistant", "", reasoning_content="Hm")
    for last, fields, start in [
        (thought, {}, "<think>\nHm"),
        (say("assistant", "<think>\nHm"), {}, "<think>\nHm"),
        (thought, {"continue_final_message": "content"}, "<think>\nHm\n</think>\n\n"),
        (thought | {"content": "So"}, {}, "<think>\nHm\n</think>\n\nSo"),
        (say("assistant", "<think>Hm</think>So"), {}, "<think>\nHm\n</think>\n\nSo"),
    ]:
        assert_prompt(puppet, CHAT, [ASK, last], OPENING + start, **fields)


def test_a_continued_reply_holds_only_what_is_new(puppet):
    steering = {"logit_bias": {ord("a"): 100}, "temperature": 0, "max_tokens": 2}

    def reply(last):
        message = puppet.post(CHAT, messages=[ASK, last], **steering)["choices"][0]["message"]
        return message.get("reasoning_content"), message["content"] or None

    assert reply(say("assistant", "It is")) == (None, "aa")
    assert reply(say("assistant", None, reasoning_content="Hm")) == ("aa", None)


def test_a_request_can_ask_for_a_new_turn_or_need_one(puppet):
    history = [ASK, say("assistant", "It is")]
    text = OPENING + "It is<|im_end|>\n<|im_start|>assistant\n"
    for path in (CHAT, RESPONSES, MESSAGES):
        for fields in ({"continue_final_message": False}, {"add_generation_prompt": True}):
            assert_prompt(puppet, path, history, text, thinking={"type": "enabled"}, **fields)
        puppet.post(path, 400, **body_of(path, [ASK]), max_tokens=1, continue_final_message=True)
    assert_prompt(puppet, RESPONSES, [ASK, history[1] | {"status": "completed"}], text)
    fields = {"messages": history, "max_tokens": 1, "response_format": {"type": "json_object"}}
    new_turn = puppet.post(CHAT, **fields, continue_final_message=False)["usage"]["prompt_tokens"]
    assert puppet.post(CHAT, **fields)["usage"]["prompt_tokens"] == new_turn
    for more in (fields, {"messages": history, "add_generation_prompt": True}, {"messages": [ASK]}):
        puppet.post(CHAT, 400, **more, continue_final_message=True)


def test_a_template_may_keep_a_queue_in_a_namespace(with_template):
    puppet = with_template(
        "{% set ns = namespace(q=[]) %}{% for m in messages %}{% set _ = ns.q.append(m.content) %}"
        "{% endfor %}{{ ns.q.pop() }}{{ ns.q.pop(0) }}{{ ns.q }}"
    )
    messages = [say("user", word) for word in "abc"]
    assert puppet.post("/apply-template", messages=messages)["prompt"] == "ca['b']"


def test_long_strings_are_parsed_like_short_ones(with_template):
    puppet = with_template(SHOWS_ALL)
    long = "a" * 5000
    arguments = {
        long: long + "b",
        'q"\\': "\\",
        "c": long + "\u00e9\n",
        "d": long + '\\"',
        "e": long,
    }
    (message,) = seen(puppet, CHAT, calling("c", arguments=arguments))
    assert message["tool_calls"][0]["function"]["arguments"] == arguments
    for tail, place in ('",]', "column 5009"), ('\t"}', "column 5007"):
        assert place in puppet.http.post(CHAT, content='{"a":"' + long + tail).text
