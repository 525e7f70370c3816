"""The official clients, each through a streamed round trip of tool calls.

The clients take what they are given on trust, so every event is also validated, without coercion,
against their types.
"""

import json

import anthropic
import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

KEY = "sesame"
ASK = {"role": "user", "content": "Light the hall."}
SCHEMA = {
    "type": "object",
    "properties": {"room": {"enum": ["hall", "attic"]}, "on": {"type": "boolean"}},
    "required": ["room", "on"],
    "additionalProperties": False,
}
LAMP = {"name": "set_lamp", "description": "Switches a lamp."}
CALLS = [{"room": "hall", "on": True}, {"room": "attic", "on": False}]
ANSWER = "The hall is lit. Goodbye."


@pytest.fixture
def puppet(start_puppet):
    return start_puppet("--api-key", KEY)


def client_of(package, kind, url):
    http = package.DefaultHttpxClient(trust_env=False)
    return kind(base_url=url, api_key=KEY, max_retries=0, http_client=http)


@pytest.fixture
def gpt(puppet):
    with client_of(openai, openai.OpenAI, puppet.url + "/v1") as client:
        yield client


@pytest.fixture
def claude(puppet):
    with client_of(anthropic, anthropic.Anthropic, puppet.url) as client:
        yield client


def validated(resource, whole_type, event_type, **fields):
    """The whole reply to a request and the events of its stream, as the server sent them."""
    with resource.with_streaming_response.create(**fields) as response:
        whole = TypeAdapter(whole_type).validate_json(response.read(), strict=True)
    with resource.with_streaming_response.create(**fields, stream=True) as response:
        blocks = response.read().decode().split("\n\n")
    assert blocks.pop() == ""
    events, adapter = [], TypeAdapter(event_type)
    for block in blocks:
        lines = dict(line.split(": ", 1) for line in block.split("\n"))
        if lines.get("data", "[DONE]") != "[DONE]" and lines.get("event") != "ping":
            events.append(adapter.validate_json(lines["data"], strict=True))
            assert lines.get("event") == getattr(events[-1], "type", None)
    return whole, events


def chat(gpt, **fields):
    def summary(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        reasoning = getattr(message, "reasoning_content", None)
        return reasoning, message.content or "", calls, choice.finish_reason

    whole, _ = validated(gpt.chat.completions, ChatCompletion, ChatCompletionChunk, **fields)
    with gpt.chat.completions.stream(**fields) as stream:
        (choice,) = stream.get_final_completion().choices
    assert summary(choice) == summary(whole.choices[0])
    return choice


def respond(gpt, **fields):
    def summary(response):
        unique = {"id", "call_id"}
        return response.status, [item.model_dump(exclude=unique) for item in response.output]

    whole, events = validated(gpt.responses, Response, ResponseStreamEvent, **fields)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    final = events[-1].response
    assert summary(final) == summary(whole)
    assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
    for index, item in enumerate(final.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert own[0].type == "response.output_item.added" and own[0].item.id == item.id
        text = getattr(item, "arguments", None) or getattr(item, "input", None)
        pieces = [event.delta for event in own if event.type.endswith(".delta")]
        assert "".join(pieces) == (text or item.content[0].text)
    if whole.status == "completed":
        with gpt.responses.stream(**fields) as stream:
            assert stream.get_final_response().output_text == whole.output_text
    return final


def message(claude, **fields):
    def summary(reply):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in reply.content]
        return blocks, reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens

    types = anthropic.types
    whole, events = validated(claude.messages, types.Message, types.RawMessageStreamEvent, **fields)
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    edges = [(e.type, e.index) for e in events if e.type.startswith("content_block_st")]
    stages = ("content_block_start", "content_block_stop")
    assert edges == [(stage, index) for index in range(len(whole.content)) for stage in stages]
    with claude.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole)
    return streamed


def test_chat_round_trip(gpt, puppet):
    tools = [{"type": "function", "function": LAMP | {"parameters": SCHEMA}}]
    fields = {"model": "any", "tools": tools}
    first = chat(gpt, **fields, messages=[ASK], extra_body=puppet.says("calls"))
    asked = first.message
    assert (asked.reasoning_content, asked.content) == ("Two rooms.", "On it.")
    assert [json.loads(call.function.arguments) for call in asked.tool_calls] == CALLS
    assert first.finish_reason == "tool_calls" and len({c.id for c in asked.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in asked.tool_calls]
    history = [ASK, asked, *results]
    last = chat(gpt, **fields, messages=history, extra_body=puppet.says("answer"))
    assert (last.message.content, last.finish_reason) == (ANSWER, "stop")


def test_responses_round_trip(gpt, puppet):
    tools = [{"type": "function", **LAMP, "parameters": SCHEMA, "strict": False}]
    fields = {"model": "any", "tools": tools, "store": False}
    first = respond(gpt, **fields, input=[ASK], extra_body=puppet.says("calls"))
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Two rooms.", "On it.")
    assert [json.loads(call.arguments) for call in calls] == CALLS

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls
    ]
    history = [ASK, *first.output, *results]
    last = respond(gpt, **fields, input=history, extra_body=puppet.says("answer"))
    assert (last.output_text, last.status) == (ANSWER, "completed")
    assert last.usage.input_tokens > first.usage.input_tokens + 50


def test_messages_round_trip(claude, puppet):
    tools = [LAMP | {"input_schema": SCHEMA}]
    fields = {"model": "any", "tools": tools, "thinking": {"type": "adaptive"}}
    first = message(
        claude, **fields, max_tokens=99, messages=[ASK], extra_body=puppet.says("calls")
    )
    thinking, said, *calls = first.content
    assert (thinking.thinking, said.text, first.stop_reason) == ("Two rooms.", "On it.", "tool_use")
    assert [call.input for call in calls] == CALLS

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    history = [ASK, {"role": "assistant", "content": first.content}]
    fields["messages"] = [*history, {"role": "user", "content": results}]
    last = message(claude, **fields, max_tokens=99, extra_body=puppet.says("answer"))
    assert (last.content[-1].text, last.stop_reason) == (ANSWER, "end_turn")
    counted = claude.messages.count_tokens(**fields).input_tokens
    assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens
    assert last.usage.cache_read_input_tokens > 0


def test_forced_call_comes_token_by_token_in_every_dialect(gpt, claude):
    lamp = LAMP | {"strict": True}
    common = {"model": "any", "extra_body": {"seed": 1, "cache_prompt": False}}
    choice = chat(
        gpt,
        **common,
        messages=[ASK],
        tools=[{"type": "function", "function": lamp | {"parameters": SCHEMA}}],
        tool_choice={"type": "function", "function": {"name": "set_lamp"}},
        reasoning_effort="none",
    )
    response = respond(
        gpt,
        **common,
        input=[ASK],
        tools=[{"type": "function", **lamp, "parameters": SCHEMA}],
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
    )
    reply = message(
        claude,
        **common,
        messages=[ASK],
        tools=[lamp | {"input_schema": SCHEMA}],
        tool_choice={"type": "tool", "name": "set_lamp"},
        max_tokens=999,
    )
    (in_chat,), (in_response,), (block,) = choice.message.tool_calls, response.output, reply.content
    for arguments in (in_chat.function.arguments, in_response.arguments, json.dumps(block.input)):
        jsonschema.validate(json.loads(arguments), SCHEMA)
    assert reply.usage.output_tokens > 10


def test_custom_and_grouped_tools_come_back_as_they_were_offered(gpt, puppet):
    lamp = {"type": "function", **LAMP, "parameters": SCHEMA}
    tools = [
        {"type": "custom", "name": "apply_patch"},
        {"type": "namespace", "name": "house", "description": "", "tools": [lamp]},
        {"type": "web_search"},
    ]
    fields = {"model": "any", "tools": tools}
    (patch,) = respond(gpt, **fields, input=[ASK], extra_body=puppet.says("patch")).output
    assert (patch.type, patch.input) == ("custom_tool_call", "*** Begin\n*** End")
    done = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "ok"}
    history = [ASK, patch, done]
    (call,) = respond(gpt, **fields, input=history, extra_body=puppet.says("grouped")).output
    assert (call.namespace, call.name) == ("house", "set_lamp")


def test_message_names_its_stop_sequence(claude, puppet):
    fields = {"model": "any", "max_tokens": 9, "messages": [ASK], "stop_sequences": ["#", " Good"]}
    reply = message(claude, **fields, extra_body=puppet.says("answer"))
    assert (reply.content[-1].text, reply.stop_sequence) == ("The hall is lit.", " Good")
    assert reply.stop_reason == "stop_sequence"


def test_anthropics_client_recognises_its_errors(claude):
    def failure(client, kind, content):
        with pytest.raises(kind) as caught:
            client.messages.create(model="any", max_tokens=1, messages=[ASK | {"content": content}])
        return anthropic.types.ErrorResponse.model_validate(caught.value.body, strict=True).error

    stranger = claude.with_options(api_key="wrong")
    assert failure(stranger, anthropic.AuthenticationError, "Hi").type == "authentication_error"
    too_long = failure(claude, anthropic.BadRequestError, "and " * 5000)
    assert too_long.message.startswith("prompt is too long")
    long = [ASK | {"content": "and " * 5000}]
    assert claude.messages.count_tokens(model="any", messages=long).input_tokens > 5000
