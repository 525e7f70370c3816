"""Speculative decoding changes no reply, and what it did is reported."""

import json
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from bench.synth import build_model, mtp_head_of, write_gguf
from tests.acceptance.harness import conform, events
from tests.acceptance.modelfile import ModelFile
from tests.server.api.test_fields import THINKER, letters
from tests.server.conftest import PUPPET_TOKENS, ROUTES, asking, eventually

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES

OFF = ("--spec-type", "none")
# A length that adapts follows the clock, so only a fixed one gives counts that a test can rely on.
FIXED = ("--spec-draft-n-min", 4, "--spec-draft-n-max", 4)

LAMP = {
    "type": "object",
    "properties": {
        "room_of_the_house": {"enum": ["entrance hall", "attic"]},
        "label": {"type": "string", "maxLength": 12},
        "levels": {"type": "array", "items": {"enum": [1, 20]}, "minItems": 3, "maxItems": 6},
    },
    "required": ["room_of_the_house", "label", "levels"],
    "additionalProperties": False,
}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": LAMP}}
TOOLS = [{"type": "function", "function": {"name": "set_lamp", "parameters": LAMP, "strict": True}}]


def cycling(puppet, text="abcdefg", **fields):
    """Fields under which the reply is `text` over and over: a letter waits for all the others."""
    bias = {token: 100 - 10 * place for place, token in enumerate(letters(puppet, text))}
    penalty = {"repeat_penalty": 100, "repeat_last_n": len(text) - 1}
    return {"logit_bias": bias, **penalty, "temperature": 0, "max_tokens": 40} | fields


def requests_for(puppet):
    few = dict.fromkeys(letters(puppet, "abc"), 100)
    seeded = {"temperature": 1, "seed": 7, "max_tokens": 70}  # Past the edge of a page.
    return {
        "greedy": {"temperature": 0, "max_tokens": 70},
        "seeded": seeded | {"logit_bias": few, "n": 3},
        "penalties": seeded | {"logit_bias": few, "presence_penalty": 1, "frequency_penalty": 0.1},
        "bad words": seeded | {"logit_bias": few, "bad_words": ["abc", "cc"]},
        "schema": seeded | {"response_format": SCHEMA, "max_tokens": 200},
        "call": seeded | {"tools": TOOLS, "tool_choice": "required", "max_tokens": 200},
        **{f"limit {n}": cycling(puppet, max_tokens=n) for n in range(20, 25)},
    }


def chat(puppet, **fields):
    return puppet.post(CHAT, **asking(CHAT, "Go.", logprobs=True, top_logprobs=3, **fields))


def essence(reply):
    """All of a reply that speculation must leave alone."""
    for choice in reply["choices"]:
        for call in choice["message"].get("tool_calls", []):
            del call["id"]
    return reply["choices"], reply["usage"]["completion_tokens"]


def drafts(reply):
    return reply["timings"].get("draft_n", 0), reply["timings"].get("draft_n_accepted", 0)


def by_position(puppet, name):
    metrics = puppet.metrics()
    return [metrics[f'tessera_{name}_total{{position="{place}"}}'] for place in range(1, 16)]


@pytest.fixture(scope="module")
def other_model(synth_model, tmp_path_factory):
    """It has the puppet's tokens, and other weights."""
    path = tmp_path_factory.mktemp("speculation") / "other.gguf"
    return ModelFile(synth_model("tiny-llama", seed=2)).with_markup(path, PUPPET_TOKENS).path


@pytest.fixture(params=["lookup", "fixed lookup", "itself", "another model"])
def drafter(request, puppet_model, other_model):
    """The flags for each way to draft."""
    return {
        "lookup": (),
        "fixed lookup": FIXED,
        "itself": ("-md", puppet_model.path, "--spec-type", "draft-simple", *FIXED),
        "another model": ("-md", other_model, *FIXED),
    }[request.param]


def test_tokens_and_logprobs_are_those_without_speculation(start_puppet, drafter):
    plain, fast = start_puppet(*OFF), start_puppet(*drafter)
    for name, fields in requests_for(plain).items():
        assert essence(chat(fast, **fields)) == essence(chat(plain, **fields)), name
    assert not any(by_position(plain, "draft_tokens"))
    assert not drafter or any(by_position(fast, "draft_tokens"))


def test_a_thinking_budget_may_run_out_anywhere_in_a_round(start_puppet, drafter, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(THINKER)
    plain, fast = (start_puppet("--chat-template-file", template, *f) for f in (OFF, drafter))
    for budget in range(20, 25):
        for answer in {}, {"response_format": SCHEMA}:
            fields = cycling(plain, max_tokens=60, reasoning_budget_tokens=budget, **answer)
            fields["reasoning_budget_message"] = " Time is up."
            reply = chat(fast, **fields)
            reasoning = reply["choices"][0]["message"]["reasoning_content"]
            assert reasoning == ("abcdefg" * 4)[:budget] + " Time is up."
            assert essence(reply) == essence(chat(plain, **fields))


def test_a_stop_may_come_anywhere_in_a_round(start_puppet, puppet_model):
    plain, fast = start_puppet(*OFF), start_puppet("-md", puppet_model.path, *FIXED)
    for length in range(2, 8):
        text = "abcdefgh"[:length]
        by_string = cycling(plain, "abcdefgh", stop="abcdefgh"[length])
        by_token = cycling(plain, text, repeat_last_n=8, ignore_eos=False)
        by_token["logit_bias"] = by_token["logit_bias"] | {plain.model.eos: 100 - 10 * length}
        for fields in by_string, by_token:
            reply = chat(fast, **fields)
            assert reply["choices"][0]["message"]["content"] == text
            assert essence(reply) == essence(chat(plain, **fields))
            assert 0 < drafts(reply)[1] <= length


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "seed": 3}], ids=str)
def test_a_model_that_drafts_for_itself_is_always_right(start_puppet, puppet_model, sampling):
    puppet = start_puppet("-md", puppet_model.path, "--spec-type", "draft-simple", *FIXED)
    drafted, accepted = drafts(chat(puppet, max_tokens=81, **sampling))
    assert accepted == drafted >= 56


def test_what_a_grammar_forces_is_drafted(start_puppet):
    puppet = start_puppet(*FIXED)
    text = "The quick brown fox jumps over the lazy dog"
    tokens = puppet.post("/tokenize", content=json.dumps(text))["tokens"]
    # Of the spellings that the grammar allows, this model prefers the tokenizer's.
    bias = {token: 40 + 10 * len(puppet.model.vocab[token]) for token in tokens}
    answer = {"type": "json_schema", "schema": {"const": text}}

    def accepted():
        reply = chat(puppet, response_format=answer, logit_bias=bias, temperature=0, max_tokens=99)
        assert json.loads(reply["choices"][0]["message"]["content"]) == text
        return drafts(reply)[1]

    # A step does not wait for the grammar's thread, so on a busy machine it may go without.
    eventually(lambda: accepted() >= len(tokens) // 2)


def test_every_route_reports_its_drafts(start_puppet):
    puppet = start_puppet(*FIXED)
    totals = [0, 0]
    for path in ROUTES:
        reply = puppet.post(path, **asking(path, "Go.", **cycling(puppet)))
        drafted, accepted = drafts(reply)
        assert 12 <= accepted <= drafted
        line = puppet.logged(reply["id"])
        assert (int(line["drafted"]), int(line["accepted"])) == (drafted, accepted)
        totals = [totals[0] + drafted, totals[1] + accepted]
    counts = [by_position(puppet, name) for name in ("draft_tokens", "draft_tokens_accepted")]
    assert [sum(places) for places in counts] == totals
    assert all(counts[1][:4]) and not any(counts[0][4:])

    body = asking(CHAT, "Go.", stream=True, **cycling(puppet))
    assert drafts(events(puppet.http.post(CHAT, json=body).content)[-1])[1] >= 12


@pytest.mark.parametrize("flags", [OFF, ("--spec-draft-n-max", 0)], ids=str)
def test_without_drafts_there_is_nothing_to_report(start_puppet, flags):
    puppet = start_puppet(*flags)
    reply = chat(puppet, **cycling(puppet))
    assert "draft_n" not in reply["timings"] and "drafted" not in puppet.logged(reply["id"])
    assert reply["usage"]["completion_tokens_details"].keys() == {"reasoning_tokens"}


@pytest.mark.parametrize(("path", "kind"), [(CHAT, ChatCompletion), (COMPLETIONS, Completion)])
def test_a_prediction_is_drafted_from(start_puppet, path, kind):
    puppet = start_puppet(*FIXED)
    # No piece of this reply comes twice, and no two of its characters are one token.
    text = "~|^`@#$%&"
    fields = asking(path, "Go.", **cycling(puppet, text, max_tokens=len(text)))

    def predicting(content):
        prediction = {"type": "content", "content": content}
        reply = conform(kind, puppet.post(path, **fields, prediction=prediction))
        assert reply["choices"] == unaided["choices"]
        details = reply["usage"]["completion_tokens_details"]
        return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]

    unaided = puppet.post(path, **fields)
    assert drafts(unaided) == (0, 0) == predicting("")
    accepted, rejected = predicting(text)
    assert accepted >= 4 and rejected == 0
    parts = [{"type": "text", "text": piece} for piece in (text[:3], text[3:6], text[6:])]
    assert predicting(parts) == (accepted, 0)
    assert predicting(text[:5] + text[:4:-1])[1] > 0
    predicting(text * 20000)  # Longer than the context.


@pytest.mark.parametrize(
    ("prediction", "param"),
    [
        ("text", "prediction"),
        ({"type": "file", "content": "a"}, "prediction.type"),
        ({"type": "content"}, "prediction.content"),
        ({"type": "content", "content": 5}, "prediction.content"),
        ({"type": "content", "content": [{"type": "image_url"}]}, "prediction.content[0].type"),
    ],
)
def test_a_wrong_prediction_is_named(puppet, prediction, param):
    error = puppet.post(CHAT, 400, **asking(CHAT, "Go.", prediction=prediction))["error"]
    assert error["param"] == param


def test_an_explicit_list_turns_lookup_off_unless_spec_default_adds_it(start_puppet, other_model):
    flags = ("-md", other_model, "--spec-type", "draft-simple", *FIXED)
    for more, hits in ((), False), (("--spec-default",), True):
        puppet = start_puppet(*flags, *more)
        text = chat(puppet, temperature=0, max_tokens=60)["choices"][0]["message"]["content"]
        prediction = {"type": "content", "content": text}
        reply = chat(puppet, temperature=0, max_tokens=60, prediction=prediction)
        assert (drafts(reply)[1] > 10) == hits


@pytest.mark.parametrize("preset", ["tiny-qwen35-mtp", "tiny-qwen35moe-mtp"])
def test_an_mtp_head_drafts_from_the_models_file_or_from_its_own(
    start_server, synth_model, tmp_path, preset
):
    whole, model = synth_model(preset), build_model(preset)
    head, headless = tmp_path / "mtp.gguf", tmp_path / "model.gguf"
    write_gguf(mtp_head_of(model), 1, head)
    model.tensors = [t for t in model.tensors if not t.name.startswith(f"blk.{model.layers}.")]
    write_gguf(model, 1, headless)
    # Noise that outweighs the logits makes even a random head agree at times.
    body = {"prompt": "Go.", "max_tokens": 70, "ignore_eos": True, "logprobs": 2, "seed": 5}
    body |= {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0}

    def reply(path, *flags):
        server = start_server(path, "--device", "cpu", "-t", 1, "-c", 256, *flags)
        return server.post(COMPLETIONS, body)

    plain = reply(whole, *OFF)
    within = reply(whole, "--spec-type", "draft-mtp", *FIXED)
    beside = reply(headless, "--spec-type", "draft-mtp", "-md", head, *FIXED)
    assert within["choices"] == beside["choices"] == plain["choices"]
    assert drafts(within) == drafts(beside) and drafts(within)[1] > 0


def test_a_drafters_file_is_closed_once_it_is_loaded(launch, other_model):
    process = Path("/proc", str(launch("-md", other_model).process.pid))
    assert other_model not in (process / "maps").read_text()
    assert other_model not in {str(link.resolve()) for link in (process / "fd").iterdir()}
