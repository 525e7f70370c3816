"""Random samples under each schema are valid, by an independent validator.

The model's weights are random, so it writes whatever the masks allow.
"""

import json

import jsonschema
import pytest
from schemas import SCHEMAS

# What each template has to mention for the server to take it for that family's.
FAMILIES = {
    "qwen-json": "<tool_call>",
    "qwen-xml": "<tool_call><function=",
    "llama": "<|start_header_id|>ipython",
    "gemma": "<|tool_call>",
    "dsml": "<｜DSML｜tool_calls>",
}
# A bias that ends strings and lists before the tokens run out. Ids below 256 are bytes.
CLOSERS = {'"': 5, "}": 3, "]": 2, ",": 1}
# A random model never spells out the tag that would end a free, unquoted string.
ENDLESS = {"any object", "lengths", "pydantic order", "zod"}


def finished(server, count, **fields):
    """The messages of `count` replies that ended by themselves."""
    body = {
        "messages": [{"role": "user", "content": "Go"}],
        "logit_bias": {ord(byte): bias for byte, bias in CLOSERS.items()},
        "temperature": 1.5,
        "max_tokens": 1000,
        **fields,
    }
    messages = []
    for seed in range(20):
        wanted = {"n": count - len(messages), "seed": seed}
        choices = server.post("/v1/chat/completions", body | wanted)["choices"]
        messages += [c["message"] for c in choices if c["finish_reason"] != "length"]
        if len(messages) == count:
            return messages
    pytest.fail(f"only {len(messages)} of {count} replies ended")


def check(texts, schema):
    dialect = jsonschema.validators.validator_for(schema)
    validator = dialect(schema, format_checker=dialect.FORMAT_CHECKER)
    for text in texts:
        validator.validate(json.loads(text))


def test_a_thousand_answers_are_valid(start_server, synth_model):
    server = start_server(synth_model("tiny-llama"), "--device", "cpu", "-t", "1", "-np", "48")
    distinct = set()
    for schema in SCHEMAS.values():
        wrapper = {"name": "answer", "schema": schema, "strict": True}
        wanted = {"type": "json_schema", "json_schema": wrapper}
        texts = [m["content"] for m in finished(server, 48, response_format=wanted)]
        check(texts, schema)
        distinct.update(texts)
    assert len(SCHEMAS) * 48 >= 1000 and len(distinct) > 800


@pytest.mark.parametrize("family", FAMILIES)
def test_strict_calls_parse_into_valid_arguments(start_server, synth_model, tmp_path, family):
    template = tmp_path / "template.jinja"
    template.write_text(f"{{# {FAMILIES[family]} #}}{{{{ messages[0].content }}}}", "utf-8")
    flags = ("--device", "cpu", "-t", "1", "--chat-template-file", template)
    server = start_server(synth_model("tiny-llama"), *flags)
    for name, schema in SCHEMAS.items():
        if name in ENDLESS and family not in ("qwen-json", "llama"):
            continue
        function = {"name": "f", "parameters": schema, "strict": True}
        tools = [{"type": "function", "function": function}]
        replies = finished(
            server, 2, tools=tools, tool_choice="required", parallel_tool_calls=False
        )
        check([reply["tool_calls"][0]["function"]["arguments"] for reply in replies], schema)
