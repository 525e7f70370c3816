"""Calls on their way to the official clients: in pieces, cut off, malformed or unknown."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.acceptance.modelfile import MARKUP, ModelFile
from tests.server.api.test_clients import ASK, chat, client_of, message, respond, validated

LONG = 123456789012345678901234567890
START = '<tool_call>\n{"name": "write", "arguments": {"input": "one'
END = "}}\n</tool_call>"
XML_END = "\n</parameter>\n</function>\n</tool_call>"
SCRIPTS = {  # Each piece is one token.
    "pieces": [START, '\\n\\"two', f'\\u00e9", "n": {LONG}', END],
    "malformed": [START, '" and "two"', END],
    "abandoned": [START],
    "unclosed": ["So. ", "<tool_call>", "\n<function=write>\n<parameter=input>\n", "a b", XML_END],
    "mention": ["So. ", "<tool_call>", " is a tag.", "More.", "Done."],
}
ARGUMENTS = {"input": 'one\n"twoé', "n": LONG}
OBJECT = {"type": "object"}


@pytest.fixture(scope="module")
def model(synth_model, tmp_path_factory):
    pieces = dict.fromkeys(piece for script in SCRIPTS.values() for piece in script)
    path = tmp_path_factory.mktemp("calls") / "scripted.gguf"
    return ModelFile(synth_model("tiny-llama")).with_markup(
        path, [*dict.fromkeys([*MARKUP, *pieces])]
    )


@pytest.fixture
def url(start_server, model):
    return start_server(model.path, "--device", "cpu", "-t", 1, "-c", 4096).url


@pytest.fixture
def gpt(url):
    with client_of(openai, openai.OpenAI, url + "/v1") as client:
        yield client


@pytest.fixture
def claude(url):
    with client_of(anthropic, anthropic.Anthropic, url) as client:
        yield client


def saying(model, name):
    """Fields under which the reply is that script: the penalty drops each piece once it is said."""
    tokens = [*map(model.vocab.index, SCRIPTS[name]), model.eos]
    bias = {token: 100 - 12 * place for place, token in enumerate(tokens)}
    penalty = {"repeat_penalty": 100, "repeat_last_n": len(tokens)}
    return {"model": "any", "extra_body": {"logit_bias": bias, **penalty, "temperature": 0}}


def in_chat(name):
    return {"messages": [ASK], "tools": [{"type": "function", "function": {"name": name}}]}


def in_response(name, kind="function"):
    schema = {"parameters": OBJECT, "strict": False} if kind == "function" else {}
    return {"input": [ASK], "tools": [{"type": kind, "name": name, **schema}]}


def in_message(name, max_tokens=9):
    tools = [{"name": name, "input_schema": OBJECT}]
    return {"messages": [ASK], "tools": tools, "max_tokens": max_tokens}


@pytest.mark.parametrize("offered", ["write", "another"])
def test_call_arrives_with_all_its_digits_in_every_dialect(gpt, claude, model, offered):
    fields = saying(model, "pieces")
    (call,) = chat(gpt, **fields, **in_chat(offered)).message.tool_calls
    (item,) = respond(gpt, **fields, **in_response(offered)).output
    (block,) = message(claude, **fields, **in_message(offered)).content
    assert call.function.name == item.name == block.name == "write"
    assert json.loads(call.function.arguments) == json.loads(item.arguments) == ARGUMENTS
    assert block.input == ARGUMENTS


def test_tool_that_is_not_allowed_is_not_called(gpt, model):
    fields = saying(model, "pieces") | in_chat("another")
    allowed = {"mode": "auto", "tools": fields["tools"]}
    fields["tools"] = fields["tools"] + in_chat("write")["tools"]
    choice = chat(gpt, **fields, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert (choice.message.content, choice.finish_reason) == ("".join(SCRIPTS["pieces"]), "stop")


def test_each_token_of_a_call_is_sent_as_it_comes(gpt, claude, model):
    fields = saying(model, "pieces") | {"stream": True}
    pieces = ['{"input":"one', '\\n\\"two', 'é","n":', f"{LONG}}}"]
    events = claude.messages.create(**fields, **in_message("write"))
    assert [e.delta.partial_json for e in events if e.type == "content_block_delta"] == pieces
    for kind, wanted in ("function", pieces), ("custom", ["one", '\n"two', "é"]):
        events = gpt.responses.create(**fields, **in_response("write", kind))
        assert [event.delta for event in events if event.type.endswith(".delta")] == wanted


@pytest.mark.parametrize(("script", "limit"), [("pieces", 1), ("malformed", 9), ("abandoned", 9)])
def test_unfinished_call_is_never_closed_in_any_dialect(gpt, claude, model, script, limit):
    fields = saying(model, script)
    (choice,) = gpt.chat.completions.create(**fields, **in_chat("write"), max_tokens=limit).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == (None, "length")
    assert call.function.arguments.rstrip('"') == '{"input":"one'

    for kind in "function", "custom":
        asked = fields | in_response("write", kind) | {"max_output_tokens": limit}
        whole, events = validated(gpt.responses, Response, ResponseStreamEvent, **asked)
        assert not [event for event in events if event.type.endswith(".done")]
        for response in whole, events[-1].response:
            assert [response.status, *(item.status for item in response.output)] == [
                "incomplete"
            ] * 2

    types = anthropic.types.Message, anthropic.types.RawMessageStreamEvent
    whole, events = validated(claude.messages, *types, **fields, **in_message("write", limit))
    assert [block.input for block in whole.content] == [{}]
    assert whole.stop_reason == events[-2].delta.stop_reason == "max_tokens"
    assert "content_block_stop" not in [event.type for event in events]


def test_call_that_ends_open_reasoning_outlasts_a_budget(start_server, model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[-1].content }}<think>{# </think> <tool_call><function= #}")
    flags = "--device", "cpu", "-t", 1, "-c", 4096, "--chat-template-file", template
    url = start_server(model.path, *flags, "--reasoning-budget", 2).url

    def reply(script, **fields):
        with client_of(openai, openai.OpenAI, url + "/v1") as gpt:
            fields |= saying(model, script) | in_chat("write")
            (choice,) = gpt.chat.completions.create(**fields).choices
        said = choice.message
        calls = [call.function.arguments for call in said.tool_calls or []]
        return said.reasoning_content, said.content, calls, choice.finish_reason

    assert reply("unclosed") == ("So.", None, ['{"input":"a b"}'], "tool_calls")
    assert reply("unclosed", max_tokens=4) == ("So.", None, ['{"input":"a b'], "length")
    reasoning, answer, calls, _ = reply("mention", max_tokens=6)
    assert (reasoning, answer, calls) == ("So. <tool_call> is a tag.", "More.Done.", [])


def test_logprobs_that_would_not_fit_are_refused_only_if_the_client_asks_for_so_many(gpt, model):
    fields = saying(model, "abandoned") | {"messages": [ASK], "n": 64}
    fields |= {"logprobs": True, "top_logprobs": 20}
    with pytest.raises(openai.BadRequestError, match="'max_tokens' may be at most 3120 "):
        gpt.chat.completions.create(**fields, max_tokens=3121)
    assert list(gpt.chat.completions.create(**fields, max_tokens=3121, stream=True))
    for limit in {}, {"max_tokens": 3120}:
        (row,) = gpt.chat.completions.create(**fields, **limit).choices[-1].logprobs.content
        assert (row.token, len(row.top_logprobs)) == (START, 20)
