"""Tool calls and structured output.

The schemas admit finitely many values, so a server that enforces them gets valid, finished
output from any model, even one with random weights.
"""

import json

import jsonschema
import pytest
from harness import CHAT, HELLO, counts, finish, parts, refusal, text

pytestmark = pytest.mark.tools


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def tool(name):
    function = {"name": name, "description": name, "parameters": SCHEMAS[name], "strict": True}
    return {"type": "function", "function": function}


def formatted(schema):
    wrapper = {"name": "answer", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": wrapper}}


SCHEMAS = {
    "set_lamp": record(room={"type": "string", "enum": ["hall", "attic"]}, on={"type": "boolean"}),
    "set_fan": record(speed={"type": "integer", "enum": [1, 2, 3]}),
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
ROOM = {"max_tokens": 300, "temperature": 0, **NO_THINKING}
CALLING = {**ROOM, "tools": [tool(name) for name in SCHEMAS], "parallel_tool_calls": False}


def calls(reply):
    """The (name, arguments) of every call in a whole reply, checked against the tool's schema."""
    found = []
    for call in parts(reply)[0]["message"].get("tool_calls") or []:
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        assert call["id"]
        jsonschema.validate(arguments, SCHEMAS[name])
        found.append((name, arguments))
    assert found, f"no call, only {text(reply)!r:.80}"
    return found


def test_tool_choice_required(agent):
    reply = agent.chat(**CALLING, tool_choice="required")
    assert len(calls(reply)) == 1 and finish(reply) == "tool_calls"


def test_tool_choice_named(agent):
    for name in SCHEMAS:
        reply = agent.chat(**CALLING, tool_choice={"type": "function", "function": {"name": name}})
        assert [called for called, _ in calls(reply)] == [name]
        assert finish(reply) in ("tool_calls", "stop")  # OpenAI itself says "stop" here


def test_streamed_call_equals_whole_call(agent):
    # This test is about the deltas, so the bias helps a server that allows text before a call.
    favoured = [agent.model.vocab.index("<tool_call>"), agent.tokenize("\n")[-1], agent.model.eos]
    fields = CALLING | agent.only(favoured, 300, temperature=2, frequency_penalty=2)
    fields["tool_choice"] = "required"
    for seed in range(20):
        fields["seed"] = seed
        response = agent.post(CHAT, agent.body(CHAT, **fields))
        if response.status_code == 200 and finish(response.json()) == "tool_calls":
            break
    whole = calls(agent.chat(**fields))
    chunks = agent.chat(**fields, stream=True)
    streamed = []
    for delta in (call for c in parts(chunks) for call in c["delta"].get("tool_calls") or []):
        if delta["index"] == len(streamed):
            assert delta["id"] and delta["type"] == "function"
            streamed.append({"name": "", "arguments": ""})
        for key, piece in delta.get("function", {}).items():
            streamed[delta["index"]][key] += piece or ""
    assert [(call["name"], json.loads(call["arguments"])) for call in streamed] == whole
    assert finish(chunks) == "tool_calls"


def test_tools_and_their_results_reach_the_prompt(agent):
    def prompt_tokens(messages, **fields):
        reply = agent.chat(messages, **agent.plain(2, **fields))
        assert not parts(reply)[0]["message"].get("tool_calls")
        return counts(reply)[0]

    def history(result):
        function = {"name": "set_fan", "arguments": '{"speed": 2}'}
        call = {"id": "call12345", "type": "function", "function": function}
        asked = {"role": "assistant", "content": None, "tool_calls": [call]}
        return [*HELLO, asked, {"role": "tool", "tool_call_id": call["id"], "content": result}]

    tools = {"tools": CALLING["tools"]}
    assert prompt_tokens(HELLO, **tools) > prompt_tokens(HELLO) + 20
    short = prompt_tokens(history("ok"), **tools)
    assert prompt_tokens(history("ok" + " and" * 30), **tools) >= short + 30
    assert prompt_tokens(history("ok"), **tools, tool_choice="none")


def test_json_schema_holds_at_any_temperature(server):
    schema = record(
        mood={"type": "string", "enum": ["calm", "cross"]},
        score={"type": "integer", "minimum": 3, "maximum": 17},
        flags={"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
        inner=record(note={"anyOf": [{"type": "null"}, {"type": "string", "maxLength": 5}]}),
    )
    for seed, temperature in enumerate((0, 1, 2)):
        reply = server.chat(**ROOM | {"temperature": temperature}, seed=seed, **formatted(schema))
        assert finish(reply) == "stop"
        jsonschema.validate(json.loads(text(reply)), schema)


def test_json_object_mode_starts_an_object(server):
    """Without a schema a random model need never finish, so only the start can be checked."""
    asked = [{"role": "user", "content": "Answer in JSON."}]
    fields = server.plain(60, response_format={"type": "json_object"}, **NO_THINKING)
    reply = server.chat(asked, **fields)
    assert text(reply).lstrip().startswith("{")
    assert finish(reply) == "length" or isinstance(json.loads(text(reply)), dict)


def test_streamed_json_keeps_multibyte_text_and_escapes(server):
    value = '𓀀 "龘" \\ 🧬'
    schema = record(value={"type": "string", "enum": [value]})
    chunks = server.chat(**ROOM, **formatted(schema), stream=True)
    assert (json.loads(text(chunks)), finish(chunks)) == ({"value": value}, "stop")


def test_unusable_constraints_are_refused(agent):
    for fields in (
        {"response_format": {"type": "yaml"}},
        formatted(record(a={"$ref": "#/$defs/missing"})),
        formatted(record(a={"type": "colour"})),
        {"tools": CALLING["tools"], "tool_choice": {"type": "function", "function": {"name": "x"}}},
    ):
        refusal(agent.post(CHAT, agent.body(CHAT, **fields)))
