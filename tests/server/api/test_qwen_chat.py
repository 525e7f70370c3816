"""Conversations with a model that has recurrent state, under a template like Qwen3.8's."""

import json
from pathlib import Path

import pytest

from tests.acceptance.modelfile import MARKUP, ModelFile

# Each of these is one token of the model.
CALL = (
    "Hm.\n</think>\n\n<tool_call>\n<function=set_lamp>\n<parameter=room>\n12\n</parameter>\n"
    "<parameter=level>\n12\n</parameter>\n</function>\n</tool_call>"
)
HASTY_CALL = CALL.replace("</think>", "")
ANSWER = "It worked.\n</think>\n\nThe lamp is lit."

SCHEMA = {
    "type": "object",
    "properties": {"room": {"type": "string"}, "level": {"type": "integer"}},
}
TOOLS = [{"type": "function", "function": {"name": "set_lamp", "parameters": SCHEMA}}]
INTERVAL = 128  # Between the places where state can be saved.


@pytest.fixture
def start_chat(synth_model, start_server, tmp_path):
    """start_chat(*flags) gives the log, and ask(messages, reply, **fields)."""
    model = ModelFile(synth_model("tiny-qwen35")).with_markup(
        tmp_path / "model.gguf", [*MARKUP, CALL, HASTY_CALL, ANSWER]
    )
    template = Path(__file__).with_name("like_qwen38.jinja")

    def start(*flags):
        server = start_server(
            model.path, "--device", "cpu", "--chat-template-file", template, *flags
        )

        def ask(messages, reply, **fields):
            bias = {model.vocab.index(reply): 100, model.eos: 50}  # The penalty then lets it end.
            steering = {
                "logit_bias": bias,
                "repeat_penalty": 100,
                "repeat_last_n": 1,
                "temperature": 0,
            }
            body = {"messages": messages, "tools": TOOLS, **steering, **fields}
            response = server.post("/v1/chat/completions", body)
            usage = response["usage"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            return response["choices"][0]["message"], usage["prompt_tokens"], cached

        return server.log.read_text(), ask

    return start


def says(role, length):
    return {"role": role, "content": "0123456789" * (length // 10)}


@pytest.mark.parametrize("reply", [CALL, HASTY_CALL], ids=["closed", "open"])
def test_an_agents_request_gets_reasoning_and_typed_arguments(start_chat, reply):
    _, ask = start_chat()
    messages = [says("system", 10), says("user", 10), says("system", 10)]
    message, _, _ = ask(messages, reply, reasoning_effort="high")
    assert message["reasoning_content"].strip() == "Hm." and not message["content"]
    (call,) = message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"room": "12", "level": 12}


def test_turns_resume_where_they_diverge(start_chat):
    log, ask = start_chat("-np", 1, "--ctx-checkpoints", 6)
    assert "(6 checkpoints)" in log
    messages = [says("user", 700)]
    message, first_prompt, _ = ask(messages, CALL)

    # The reasoning stays while the model calls tools, so each prompt continues the last.
    last_prompt = first_prompt
    for reply in [CALL] * 7 + [ANSWER]:
        result = says("tool", 100) | {"tool_call_id": message["tool_calls"][0]["id"]}
        messages += [message, result]
        message, prompt, cached = ask(messages, reply)
        assert last_prompt - INTERVAL <= cached < prompt
        last_prompt = prompt
    assert message["content"] == "The lamp is lit."

    # The next question drops all of it, from the first prompt's open tag on.
    _, _, cached = ask([*messages, message, says("user", 10)], ANSWER)
    assert cached == (first_prompt - 2) // INTERVAL * INTERVAL


@pytest.mark.parametrize(("conversations", "checkpoints"), [(1, 3), (2, 6), (4, 12)])
def test_three_checkpoints_serve_a_conversation(conversations, checkpoints, start_chat):
    """Long replies make checkpoints of their own, which must not push out those that are needed."""
    log, ask = start_chat("-np", 1, "--ctx-checkpoints", checkpoints, "-c", 16384)
    assert f"({checkpoints} checkpoints)" in log
    chats = [
        [{"role": "user", "content": str(i) * 700}, *[says("system", 10)] * (i % 2)]
        for i in range(conversations)
    ]
    call = ask([says("user", 10)], CALL)[0]
    result = says("tool", 200) | {"tool_call_id": call["tool_calls"][0]["id"]}
    prompts = [[] for _ in chats]
    for _ in range(5):
        for chat, lengths in zip(chats, prompts, strict=True):
            _, prompt, cached = ask(chat, CALL, max_tokens=270, ignore_eos=True)
            assert not lengths or cached >= lengths[-1] - INTERVAL
            lengths.append(prompt)
            chat += [call, result]
    for chat, lengths in zip(chats, prompts, strict=True):
        _, _, cached = ask([*chat, says("user", 10)], ANSWER)
        assert cached == (lengths[0] - 2) // INTERVAL * INTERVAL
