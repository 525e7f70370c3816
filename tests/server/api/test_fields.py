"""llama-server's and vLLM's own fields: each is honoured or refused."""

import json

import pytest

from tests.server.conftest import ROUTES, asking

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES

# A field, a value that would change the reply, and one that front ends send to turn it off.
REFUSED = [
    ("adaptive_target", 0.5, -1),
    ("chat_template", "{{ messages }}", ""),
    ("documents", [{"text": "a"}], []),
    ("dynatemp_range", 0.5, 0),
    ("generation_prompt", "a", ""),
    ("include_reasoning", False, True),
    ("logits_processors", ["a"], []),
    ("logprob_token_ids", [5], None),
    ("lora", [{"id": 0, "scale": 0.5}], [{"id": 0, "scale": 0.0}]),
    ("min_keep", 2, 1),
    ("mirostat", 2, 0),
    ("n_probs", 5, 0),
    ("parse_tool_calls", False, True),
    ("post_sampling_probs", True, False),
    ("prompt_logprobs", 0, None),
    ("repetition_detection", {"max_pattern_size": 3}, {}),
    ("return_token_ids", True, False),
    ("samplers", ["temperature", "top_k"], "edskypmxt"),
    ("truncate_prompt_tokens", 5, None),
    ("use_beam_search", True, False),
]


def tokens_of(puppet, **fields):
    """The ids of a greedy completion."""
    body = {"prompt": [5], "max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    names = puppet.post(COMPLETIONS, **body | fields)["choices"][0]["logprobs"]["tokens"]
    return [puppet.model.vocab.index(name.replace(" ", "Ġ")) for name in names]


def favour(*tokens):
    return {token: 100 - 15 * place for place, token in enumerate(tokens)}


def letters(puppet, text):
    return [puppet.model.vocab.index(letter) for letter in text]


@pytest.mark.parametrize("path", ROUTES)
def test_a_field_that_cannot_be_honoured_is_refused_unless_it_is_off(puppet, path):
    for name, value, _ in REFUSED:
        error = puppet.post(path, 400, **asking(path, "a", **{name: value}))["error"]
        assert f"'{name}' is not supported" in error["message"]
    puppet.post(path, **asking(path, "a", **{name: off for name, _, off in REFUSED}))


def test_fields_that_suit_only_the_other_route_are_refused(puppet):
    for path, name, value in [
        (CHAT, "echo", True),
        (CHAT, "add_special_tokens", True),
        (COMPLETIONS, "thinking_budget_tokens", 5),
    ]:
        assert (
            puppet.post(path, 400, **asking(path, "a", **{name: value}))["error"]["param"] == name
        )


def test_repeat_penalty_has_a_window_and_repetition_penalty_has_none(puppet):
    a, b, c, z = letters(puppet, "abcz")

    def reply(gap, **fields):
        prompt = [a] + [z] * gap
        return tokens_of(puppet, prompt=prompt, logit_bias=favour(a, b, c), max_tokens=2, **fields)

    assert reply(62, repeat_penalty=100) == [b, c]
    assert reply(63, repeat_penalty=100) == [b, a]
    assert reply(64, repeat_penalty=100) == [a, b]
    assert reply(4, repeat_penalty=100, repeat_last_n=5) == [b, a]
    assert reply(4, repeat_penalty=100, repeat_last_n=0) == [a, a]
    assert reply(500, repeat_penalty=100, repeat_last_n=-1) == [b, c]
    assert reply(500, repetition_penalty=100) == [b, c]
    assert reply(500, repetition_penalty=100, repeat_penalty=1) == [b, c]
    puppet.post(COMPLETIONS, 400, prompt="a", repetition_penalty=1.1, repeat_penalty=1.2)


def test_only_allowed_token_ids_are_drawn(puppet):
    allowed = letters(puppet, "xyz")
    drawn = tokens_of(
        puppet, allowed_token_ids=allowed, temperature=2, max_tokens=60, min_p=0, seed=1
    )
    assert set(drawn) == set(allowed)
    for wrong in ([], [10**6]):
        error = puppet.post(COMPLETIONS, 400, prompt="a", allowed_token_ids=wrong)["error"]
        assert error["param"].startswith("allowed_token_ids")


def test_a_bad_word_loses_its_last_token(puppet):
    q, z = letters(puppet, "QZ")
    bias = favour(q, z)
    assert tokens_of(puppet, logit_bias=bias, bad_words=[]) == [q] * 6
    assert tokens_of(puppet, logit_bias=bias, bad_words=["Q"]) == [z] * 6
    assert tokens_of(puppet, logit_bias=bias, bad_words=["QQQ"]) == [q, q, z] * 2
    puppet.post(COMPLETIONS, 400, prompt="a", bad_words=["Q"], allowed_token_ids=[q])
    puppet.post(
        COMPLETIONS, 400, prompt="a", bad_words=["Q"], response_format={"type": "json_object"}
    )


def test_a_stop_string_and_control_tokens_can_be_kept(puppet):
    def reply(*tokens, **fields):
        body = {"prompt": [5], "temperature": 0, "repeat_penalty": 100, "max_tokens": len(tokens)}
        return puppet.post(COMPLETIONS, **body, logit_bias=favour(*tokens), **fields)["choices"][0][
            "text"
        ]

    a, b, c = letters(puppet, "abc")
    assert reply(a, b, c, stop="b") == "a"
    assert reply(a, b, c, stop="b", include_stop_str_in_output=True) == "ab"
    control = puppet.model.vocab.index("<|im_start|>")
    assert reply(a, control, b) == "ab"
    assert reply(a, control, b, skip_special_tokens=False) == "a<|im_start|>b"


THINKER = "{{ messages[-1].content }}<think>{# </think> #}"


def thinking(puppet, **fields):
    """The reasoning and the answer of a model that would write Q for ever."""
    fields = {"logit_bias": favour(*letters(puppet, "Q")), "max_tokens": 12} | fields
    message = puppet.post(CHAT, **asking(CHAT, "a", **fields))["choices"][0]["message"]
    return message.get("reasoning_content", ""), message["content"]


def test_a_thinking_budget_closes_the_reasoning(with_template):
    puppet = with_template(THINKER)
    assert thinking(puppet) == thinking(puppet, thinking_budget_tokens=-1) == ("Q" * 12, "")
    for name in ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"):
        assert thinking(puppet, **{name: 5}) == ("Q" * 5, "Q" * 6)
    assert thinking(puppet, thinking={"type": "enabled", "budget_tokens": 0}) == ("", "Q" * 11)
    assert thinking(puppet, thinking_budget_tokens=2, reasoning_budget_message="!")[0] == "QQ!"


def test_a_thinking_budget_holds_though_the_closing_tag_is_banned(with_template):
    puppet = with_template(THINKER)
    for ban in {"allowed_token_ids": letters(puppet, "Q")}, {"bad_words": ["</think>"]}:
        assert thinking(puppet, thinking_budget_tokens=5, **ban) == ("Q" * 5, "Q" * 6)


def test_a_thinking_budget_counts_from_an_opening_that_the_model_writes(puppet):
    opening, q = puppet.model.vocab.index("<think>"), *letters(puppet, "Q")
    assert thinking(puppet, thinking_budget_tokens=3) == ("", "Q" * 12)
    # The penalty drops the tag once it is written, and leaves Q ahead of all others.
    steering = {"logit_bias": {opening: 100, q: 98}, "frequency_penalty": 2, "temperature": 0}
    steering |= {"allowed_token_ids": [opening, q, puppet.model.vocab.index("</think>")]}
    reasoning, answer = thinking(puppet, thinking_budget_tokens=3, **steering)
    assert 0 < len(reasoning.replace("<think>", "Q")) <= 2 and answer


def test_the_servers_budget_gives_way_to_a_requests_and_suits_a_schema(start_puppet, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(THINKER)
    puppet = start_puppet("--chat-template-file", template, "--reasoning-budget", 3)
    assert thinking(puppet) == ("QQQ", "Q" * 8)
    for name in ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"):
        assert thinking(puppet, **{name: -1})[0] == "QQQ"
    assert thinking(puppet, thinking={"budget_tokens": -1}, budget_tokens=-1)[0] == "QQQ"
    assert thinking(puppet, thinking_budget_tokens=4)[0] == "QQQQ"
    schema = {"type": "json_schema", "schema": {"const": "done"}}
    reasoning, answer = thinking(puppet, response_format=schema, max_tokens=40)
    assert (reasoning, json.loads(answer)) == ("QQQ", "done")


def test_flags_stand_in_for_fields(start_puppet, puppet_model):
    q, z = (puppet_model.vocab.index(letter) for letter in "QZ")
    puppet = start_puppet("-l", f"{q}+100", "-l", f"{z}-inf", "-r", "QQQQ", "--no-cache-prompt")
    body = {"prompt": [5] * 200, "max_tokens": 6}
    for _ in range(2):
        reply = puppet.post(COMPLETIONS, **body)
        assert (reply["usage"]["completion_tokens"], reply["timings"]["cache_n"]) == (4, 0)
    assert puppet.post(COMPLETIONS, **body, stop=[])["choices"][0]["text"] == "Q" * 6


def test_reasoning_may_stay_in_the_content(start_puppet):
    puppet = start_puppet("--reasoning-format", "none")
    body = {"messages": [{"role": "user", "content": "a"}]} | puppet.says("answer")
    message = puppet.post(CHAT, **body)["choices"][0]["message"]
    assert message["content"] == "<think>It worked.</think>The hall is lit. Goodbye."
    assert "reasoning_content" not in message
    message = puppet.post(CHAT, **body, reasoning_format="auto")["choices"][0]["message"]
    assert message["reasoning_content"] == "It worked."


def test_min_tokens_holds_back_every_way_to_stop(puppet):
    q, z = letters(puppet, "QZ")

    def reply(**fields):
        whole = puppet.post(COMPLETIONS, prompt=[5], temperature=0, **fields)
        return whole["choices"][0]["text"], whole["usage"]["completion_tokens"]

    assert reply(logit_bias=favour(puppet.model.eos, q), min_tokens=3) == ("QQQ", 4)
    assert reply(logit_bias=favour(z, q), stop_token_ids=[z]) == ("", 1)
    assert reply(logit_bias=favour(z, q), stop_token_ids=[z], min_tokens=2) == ("QQ", 3)
    assert reply(logit_bias=favour(q), stop="Q", min_tokens=2) == ("QQ", 3)
    assert reply(guided_choice=["Q"], min_tokens=9) == ("Q", 2)
    assert reply(logit_bias=favour(q), n_predict=2) == ("QQ", 2)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"grammar": 'root ::= "a"{3} [b]'}, "aaab"),
        ({"json_schema": {"const": "42"}, "grammar": ""}, '"42"'),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"guided_regex": "x{2}y"}, "xxy"),
        ({"structured_outputs": {"choice": ["only"]}}, "only"),
        ({"structured_outputs": {"grammar": 'root ::= "g"'}}, "g"),
    ],
)
def test_other_servers_formats_are_enforced(puppet, fields, text):
    assert puppet.post(COMPLETIONS, prompt="a", **fields)["choices"][0]["text"] == text
    body = {"messages": [{"role": "user", "content": "a"}], "reasoning_budget_tokens": 2}
    assert puppet.post(CHAT, **body, **fields)["choices"][0]["message"]["content"] == text


def test_a_bad_grammar_is_refused_with_its_line(puppet):
    error = puppet.post(COMPLETIONS, 400, prompt="a", grammar='root ::= x\nx ::= ("a"')["error"]
    assert (error["code"], error["param"]) == ("invalid_grammar", "grammar")
    assert "line 2" in error["message"]
    puppet.post(COMPLETIONS, 400, prompt="a", grammar='root ::= "a"', json_schema={"const": 1})
