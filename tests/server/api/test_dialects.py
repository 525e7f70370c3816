"""What reaches the template from each dialect, and the options that agents and editors need."""

import json
import subprocess

import pytest

from tests.server.conftest import asking

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASK = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"room": {"type": "string"}}}
LAMP = {"type": "function", "function": {"name": "set_lamp", "parameters": SCHEMA}}
REQUESTS = {
    CHAT: {"messages": [ASK], "max_tokens": 1},
    RESPONSES: {"input": [ASK], "max_output_tokens": 1},
    MESSAGES: {"messages": [ASK], "max_tokens": 1},
}

# A template can only talk to a test by raising.
SHOWS_ALL = """{{ raise_exception({'messages': messages, 'tools': tools,
    'thinking': enable_thinking | default(none)} | tojson) }}"""
LIKE_QWEN_3_8 = """{% set effort = reasoning_effort | default('xhigh') %}
{% if effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('No ' + effort) }}{% endif %}
{{ {'low': '1', 'medium': '22', 'xhigh': '333'}[effort] }}{{ messages[0].content }}"""


def refusal(puppet, path, **fields):
    return puppet.post(path, 400, **REQUESTS[path] | fields)["error"]


def seen_by_template(puppet, path, **fields):
    message = refusal(puppet, path, **fields)["message"]
    seen = json.loads(message[message.index("{") :])
    for entry in seen["messages"]:
        entry.pop("thinking", None)
    return seen


def texts(kind, *strings, **extras):
    return [{"type": kind, "text": text, **extras} for text in strings]


def test_agents_requests_come_down_to_the_same_chat(with_template):
    puppet = with_template(SHOWS_ALL)
    arguments = {"room": "hall"}
    call = {"name": "set_lamp", "arguments": json.dumps(arguments)}
    asked = {"role": "assistant", "content": "On it.", "reasoning_content": "Hm."}
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "In a house.\nHi"},
            asked | {"tool_calls": [{"id": "c1", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "c1", "content": "ok"},
            {"role": "user", "content": "Hurry."},
        ],
        "tools": [LAMP],
        "reasoning_effort": "high",
    }
    codex = {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "developer", "content": texts("input_text", "Be kind.")},
            {"type": "message", "role": "user", "content": texts("input_text", "In a house.")},
            ASK,
            {"type": "reasoning", "summary": [], "content": texts("reasoning_text", "Hm.")},
            {"type": "message", "role": "assistant", "content": texts("output_text", "On it.")},
            {"type": "function_call", "call_id": "c1", **call},
            {"type": "function_call_output", "call_id": "c1", "output": "ok"},
            {"type": "message", "role": "developer", "content": "Hurry."},
        ],
        "tools": [
            {"type": "function", **LAMP["function"], "strict": False},
            {"type": "web_search"},
        ],
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "k",
        "text": {"verbosity": "low"},
    }
    system = ["x-anthropic-billing-header: cc_version=2; cch=1;", "Be brief.", "Be kind."]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        *texts("text", "On it."),
        {"type": "tool_use", "id": "c1", "name": "set_lamp", "input": arguments},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": texts("text", "ok")}
    claude_code = {
        "system": texts("text", *system, cache_control={"type": "ephemeral"}),
        "messages": [
            {"role": "user", "content": texts("text", "In a house.", "Hi")},
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result]},
            {"role": "system", "content": "Hurry."},
        ],
        "tools": [
            {"name": "set_lamp", "input_schema": SCHEMA},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "metadata": {"user_id": "u"},
        "context_management": {"edits": []},
    }
    expected = seen_by_template(puppet, CHAT, **chat)
    assert expected["messages"][2]["tool_calls"][0]["function"]["arguments"] == arguments
    assert expected["thinking"] is True and expected["tools"] == [LAMP]
    assert seen_by_template(puppet, RESPONSES, **codex) == expected
    assert seen_by_template(puppet, MESSAGES, **claude_code) == expected


def test_reference_to_a_tool_is_a_result(with_template):
    found = [{"type": "tool_reference", "tool_name": "set_lamp"}]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": found}
    messages = [{"role": "user", "content": [result]}]
    (seen,) = seen_by_template(with_template(SHOWS_ALL), MESSAGES, messages=messages)["messages"]
    assert seen["role"] == "tool" and "set_lamp" in seen["content"]


def test_thinking_follows_each_dialects_default(with_template):
    puppet = with_template(SHOWS_ALL)
    on = {"chat_template_kwargs": {"enable_thinking": True}}
    for path, fields, thinking in [
        (CHAT, {}, None),
        (CHAT, {"reasoning_effort": "none"}, False),
        (CHAT, {"reasoning_effort": "none", **on}, True),
        (RESPONSES, {}, None),
        (MESSAGES, {}, False),
        (MESSAGES, {"output_config": {"effort": "high"}}, False),
    ]:
        assert seen_by_template(puppet, path, **fields)["thinking"] is thinking


def test_effort_that_a_template_lacks_becomes_the_nearest(with_template):
    puppet = with_template(LIKE_QWEN_3_8)

    def prompt_tokens(**fields):
        return puppet.post(CHAT, **REQUESTS[CHAT], **fields)["usage"]["prompt_tokens"]

    for asked, given in {
        "minimal": "low",
        "medium": "medium",
        "high": "xhigh",
        "max": "xhigh",
    }.items():
        exact = prompt_tokens(chat_template_kwargs={"reasoning_effort": given})
        assert prompt_tokens(reasoning_effort=asked) == exact
    error = refusal(puppet, CHAT, chat_template_kwargs={"reasoning_effort": "high"})
    assert error["message"].endswith("No high")


def test_tool_choice_limits_the_calls(puppet):
    def choice(**fields):
        body = {"messages": [ASK], "tools": [LAMP], **puppet.says("calls"), **fields}
        return puppet.post(CHAT, **body)["choices"][0]

    only = choice(parallel_tool_calls=False)
    assert (len(only["message"]["tool_calls"]), only["finish_reason"]) == (1, "tool_calls")
    other = {"type": "function", "function": {"name": "other"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    for none in (choice(tool_choice="none"), choice(tools=[LAMP, other], tool_choice=allowed)):
        assert "<tool_call>" in none["message"]["content"] and none["finish_reason"] == "stop"


def test_schema_holds_on_every_route(puppet):
    schema = {"enum": [{"a": 1}]}
    wrapped = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    flat = {"type": "json_schema", "schema": schema}
    completion = puppet.post("/v1/completions", prompt="a", response_format=wrapped, max_tokens=-1)
    response = puppet.post(
        RESPONSES, input="a", text={"format": flat}, reasoning={"effort": "none"}
    )
    message = puppet.post(MESSAGES, messages=[ASK], max_tokens=99, output_config={"format": flat})
    for holder in (completion["choices"], response["output"][0]["content"], message["content"]):
        assert json.loads(holder[0]["text"]) == {"a": 1}


def test_refusals_name_the_field(puppet):
    def strict(schema):
        return {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}

    def user(**part):
        return [{"role": "user", "content": [part]}]

    for path, name, fields in [
        (CHAT, "tools[1].function.name", {"tools": [LAMP, LAMP]}),
        (CHAT, "tools[0].function.name", {"tools": [{"function": {"name": 'a"b'}}]}),
        (CHAT, "tools[0].type", {"tools": [{"type": "retrieval"}]}),
        (CHAT, "tools[1].function", {"tools": [LAMP, strict({"type": "colour"})]}),
        (CHAT, "tool_choice", {"tool_choice": "required"}),
        (CHAT, "function_call", {"function_call": {"name": "f"}}),
        (CHAT, "response_format.json_schema.schema", {"response_format": {"type": "json_schema"}}),
        (CHAT, "logit_bias", {"logit_bias": [[1]]}),
        (RESPONSES, "conversation", {"conversation": "conv_1"}),
        (RESPONSES, "background", {"background": True}),
        (RESPONSES, "n", {"n": 2}),
        (RESPONSES, "input[0].id", {"input": [{"type": "item_reference"}]}),
        (RESPONSES, "input[0].content[0].type", {"input": user(type="input_image")}),
        (RESPONSES, "tool_choice.type", {"tool_choice": {"type": "web_search"}}),
        (MESSAGES, "max_tokens", {"max_tokens": None}),
        (MESSAGES, "messages[0].content[0].type", {"messages": user(type="image")}),
        (MESSAGES, "tool_choice", {"tool_choice": {"type": "tool", "name": "absent"}}),
        (MESSAGES, "mcp_servers", {"mcp_servers": [{}]}),
    ]:
        assert refusal(puppet, path, **fields)["message"].startswith(f"'{name}' ")


def test_llama_servers_spellings_are_understood(puppet):
    a, end = ord("a"), puppet.model.eos
    fields = {
        "messages": [ASK],
        "temperature": 0,
        "function_call": "none",
        "repeat_penalty": 100,
        "repeat_last_n": 1,
    }
    for bias in ([[a, 100], [end, 50]], [["a", 100], ["b", False], [end, 50]]):
        reply = puppet.post(CHAT, **fields, max_tokens=-1, logit_bias=bias)
        assert reply["choices"][0]["message"]["content"] == "a"


def test_suffix_makes_a_fill_in_the_middle_prompt(puppet):
    def complete(**fields):
        return puppet.post("/v1/completions", **fields, temperature=0, logprobs=0, max_tokens=4)

    spelled = "<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>"
    expected, filled = complete(prompt=spelled), complete(prompt="def f(", suffix="): pass")
    assert filled["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    scores = [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in (filled, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    separator = {puppet.model.vocab.index("<|file_sep|>"): 100}
    (choice,) = complete(prompt="a", suffix="b", logit_bias=separator)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def test_cors_is_off_unless_origins_are_listed(start_puppet):
    def allowed(puppet, origin, method="GET"):
        response = puppet.http.request(method, "/v1/models", headers={"Origin": origin})
        return response.headers.get("Access-Control-Allow-Origin")

    assert allowed(start_puppet(), "http://localhost:3000") is None
    assert allowed(start_puppet("--cors-origins", "*"), "https://a.test") == "https://a.test"
    listed = start_puppet("--cors-origins", "https://Chat.test/, localhost", "--api-key", "k")
    for origin in ("https://chat.test", "http://localhost:3000", "http://[::1]"):
        assert allowed(listed, origin) == origin  # On a 401, so that the page can read it.
    for origin in (
        "http://chat.test",
        "https://chat.test.example",
        "http://localhost.test",
        "null",
    ):
        assert allowed(listed, origin) is allowed(listed, origin, "OPTIONS") is None
    asked = {"Origin": "https://chat.test", "Access-Control-Request-Headers": "x-api-key"}
    preflight = listed.http.options(MESSAGES, headers=asked)
    assert preflight.status_code == 200
    assert preflight.headers["Access-Control-Allow-Headers"] == "x-api-key"


def test_fields_of_another_dialect_are_not_dropped(with_template):
    puppet = with_template("{{ messages[0].content }}")
    assert "input_schema" in refusal(puppet, MESSAGES, tools=[LAMP])["message"]
    reply = puppet.post(RESPONSES, input="Hi", max_tokens=3, ignore_eos=True)
    assert reply["usage"]["output_tokens"] == 3
    nothing = [{"role": "user", "content": []}]
    assert "some text" in refusal(puppet, MESSAGES, messages=nothing)["message"]


def test_every_spelling_of_thinking_works_on_every_route(with_template):
    puppet = with_template(SHOWS_ALL)
    for path in REQUESTS:
        for fields, thinking in [
            ({"reasoning_effort": "high"}, True),
            ({"reasoning": {"effort": "high"}}, True),
            ({"reasoning": {"effort": "none"}}, False),
            ({"thinking": {"type": "enabled"}}, True),
            ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False),
            ({"thinking": False}, False),
        ]:
            assert seen_by_template(puppet, path, **fields)["thinking"] is thinking


def test_every_spelling_of_a_limit_or_a_format_works_on_every_route(with_template):
    puppet = with_template("{{ messages[0].content }}")
    flat = {"type": "json_schema", "schema": {"const": 7}}
    steering = {"logit_bias": {ord("a"): 100}, "temperature": 0, "max_tokens": 4}
    for path, text_of in {
        "/v1/completions": lambda reply: reply["choices"][0]["text"],
        CHAT: lambda reply: reply["choices"][0]["message"]["content"] or "",
        RESPONSES: lambda reply: "".join(item["content"][0]["text"] for item in reply["output"]),
        MESSAGES: lambda reply: "".join(block["text"] for block in reply["content"]),
    }.items():
        for fields, text in [
            ({}, "aaaa"),
            ({"max_completion_tokens": 2}, "aa"),
            ({"max_output_tokens": 2}, "aa"),
            ({"stop": "aa", "stop_sequences": ["b"]}, ""),
            ({"stop": "b", "stop_sequences": ["aa"]}, ""),
            ({"response_format": flat}, "7"),
            ({"text": {"format": flat}}, "7"),
            ({"output_config": {"format": flat}}, "7"),
        ]:
            reply = puppet.post(path, **asking(path, "Hi") | steering | fields)
            assert text_of(reply).strip() == text, (path, fields)


def test_what_a_route_cannot_honour_is_refused(puppet):
    two_formats = {"type": "json_object"}, {"type": "json_schema", "schema": SCHEMA}
    for paths, name, fields in [
        ([RESPONSES, MESSAGES], "logprobs", {"logprobs": True}),
        ([RESPONSES, MESSAGES, "/v1/completions"], "top_logprobs", {"top_logprobs": 2}),
        ([CHAT, RESPONSES, "/v1/completions"], "system", {"system": "Be brief."}),
        ([CHAT, MESSAGES, "/v1/completions"], "instructions", {"instructions": "Be brief."}),
        (["/v1/completions"], "tools", {"tools": [LAMP]}),
        (REQUESTS, "echo", {"echo": True}),
        (REQUESTS, "suffix", {"suffix": "a"}),
        (REQUESTS, "best_of", {"best_of": 2}),
        (REQUESTS, "functions", {"functions": [LAMP["function"]]}),
        (
            REQUESTS,
            "output_format",
            dict(zip(("response_format", "output_format"), two_formats, strict=True)),
        ),
    ]:
        for path in paths:
            error = puppet.post(path, 400, **asking(path, "Hi", **fields))["error"]
            assert error["message"].startswith(f"'{name}' ")


def test_parallel_tool_calls_holds_on_messages(puppet):
    body = REQUESTS[MESSAGES] | puppet.says("calls") | {"max_tokens": 9}
    tools = [{"name": "set_lamp", "input_schema": SCHEMA}]
    for parallel, count in [(True, 2), (False, 1)]:
        reply = puppet.post(MESSAGES, **body, tools=tools, parallel_tool_calls=parallel)
        assert [block["type"] for block in reply["content"]].count("tool_use") == count


def test_tools_that_cannot_be_called_may_have_any_name(with_template):
    tools = [{"type": "function", "function": {"name": "set lamp"}}] * 2
    seen = seen_by_template(with_template(SHOWS_ALL), CHAT, tools=tools, tool_choice="none")
    assert seen["tools"] == tools


def test_blank_lines_after_a_template_add_nothing(with_template):
    def prompt_tokens(ending):
        puppet = with_template("{% if true %}{{ messages[0].content }}{% endif %}" + ending)
        return puppet.post(CHAT, **REQUESTS[CHAT])["usage"]["prompt_tokens"]

    assert prompt_tokens("\n\n\r\n\n") == prompt_tokens("")


def test_template_file_is_read_as_saved_or_refused(tessera, start_puppet, puppet_model, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_bytes("é\r\n{{ messages[0].content }}\r\n".encode("utf-8-sig"))
    puppet = start_puppet("--chat-template-file", path)
    expected = puppet.post("/tokenize", content="é\nHi", add_special=True)["tokens"]
    assert puppet.post(CHAT, **REQUESTS[CHAT])["usage"]["prompt_tokens"] == len(expected)

    flags = [
        "-m",
        puppet_model.path,
        "--device",
        "cpu",
        "--port",
        "0",
        "--chat-template-file",
        path,
    ]
    for content, words in [
        ("{{ a }}".encode("utf-16"), "not UTF-8"),
        (b"", "not a Jinja chat template"),
        (b'{"chat_template": "{{ a }}"}', "this is JSON"),
        (b'"{{ a }}\\n"', "this is JSON"),
        (b"{% if %}", "does not parse"),
    ]:
        path.write_bytes(content)
        result = subprocess.run([tessera, "serve", *flags], capture_output=True, timeout=300)
        assert result.returncode == 1 and words in result.stderr.decode()


@pytest.mark.parametrize(
    ("for_late_system", "shown"),
    [("{{ m.content }}", "22"), ("", "1" + "22"), ("{{ raise_exception('No') }}", "1" + "22")],
    ids=["shows", "drops", "raises"],
)
def test_a_late_system_message_is_never_lost(with_template, for_late_system, shown):
    puppet = with_template(
        "{% for m in messages %}{% if m.role == 'user' %}1{{ m.content }}"
        f"{{% else %}}{for_late_system}{{% endif %}}{{% endfor %}}"
    )
    messages = [{"role": "user", "content": "0"}, {"role": "system", "content": "22"}]
    usage = puppet.post(CHAT, messages=messages, max_tokens=1)["usage"]
    expected = puppet.post("/tokenize", content="10" + shown, add_special=True)["tokens"]
    assert usage["prompt_tokens"] == len(expected)


def test_an_earlier_turn_may_have_only_reasoning_or_a_refusal(with_template):
    puppet = with_template(SHOWS_ALL)
    thought = {"role": "assistant", "content": "", "reasoning_content": "Hm."}
    for sent, seen in [
        ({"reasoning_content": "Hm."}, thought),
        ({"reasoning": "Hm."}, thought),
        ({"refusal": "No."}, {"role": "assistant", "content": "No."}),
    ]:
        messages = [ASK, {"role": "assistant", "content": None} | sent, ASK]
        assert seen_by_template(puppet, CHAT, messages=messages)["messages"][1] == seen


def test_json_object_with_an_empty_schema_is_still_an_object(puppet):
    (quote,) = puppet.post("/tokenize", content='"')["tokens"][-1:]
    body = REQUESTS[CHAT] | {"temperature": 0, "logit_bias": {quote: 100}}

    def first_token(kind):
        reply = puppet.post(CHAT, **body, response_format={"type": kind, "schema": {}})
        return reply["choices"][0]["message"]["content"]

    assert first_token("json_schema").strip() == '"' != first_token("json_object").strip()
