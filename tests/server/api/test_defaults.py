"""What stands in for the fields that a request leaves out: flags, then the model's files."""

import json

import pytest
from tiny_models import write_tiny_model

from tests.acceptance.modelfile import ModelFile
from tests.server.conftest import ROUTES, asking

CPU = ("--device", "cpu")

# A field, its flag, a value that changes the reply, and the value without the flag.
SAMPLING = [
    ("temperature", "--temp", 0.1, 0.8),
    ("top_k", "--top-k", 2, 40),
    ("top_p", "--top-p", 0.1, 0.95),
    ("min_p", "--min-p", 0.9, 0.05),
    ("repeat_penalty", "--repeat-penalty", 0.1, 1),
    ("presence_penalty", "--presence-penalty", -2, 0),
    ("frequency_penalty", "--frequency-penalty", -2, 0),
]


def sample(puppet, **fields):
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "cache_prompt": False}
    return puppet.post("/v1/completions", **body, **fields)["choices"][0]["text"]


@pytest.mark.parametrize(("field", "flag", "value", "usual"), SAMPLING)
def test_a_sampling_flag_is_its_fields_default(start_puppet, field, flag, value, usual):
    plain, flagged = start_puppet(), start_puppet(flag, value, "--seed", 7)
    without, changed = sample(plain, seed=7), sample(plain, seed=7, **{field: value})
    assert without != changed
    assert sample(flagged) == sample(flagged, **{field: None}) == changed
    assert sample(flagged, **{field: usual}) == without


def in_force(server):
    (line,) = [s for s in server.log.read_text().splitlines() if "sampling defaults: " in s]
    return line.split("sampling defaults: ")[1]


def sample_at(server, **fields):
    body = {"prompt": [5], "max_tokens": 100, "ignore_eos": True, "cache_prompt": False, "seed": 7}
    return server.post("/v1/completions", body | fields)["choices"][0]["text"]


def test_without_advice_the_defaults_are_llama_servers(puppet):
    assert in_force(puppet).startswith(
        "temperature 0.8, top_k 40, top_p 0.95, min_p 0.05, repeat_penalty 1, repeat_last_n 64"
    )


def test_a_gguf_files_settings_come_after_flags_and_fields(start_server, synth_model, tmp_path):
    model = synth_model("tiny-llama")
    advice = {"temp": 0.6, "top_k": 5, "top_p": 7.0, "penalty_repeat": 1.5, "penalty_last_n": 3}
    advised = ModelFile(model).with_markup(tmp_path / "advised.gguf", (), mirostat=2, **advice)
    plain, server = start_server(model, *CPU), start_server(advised.path, *CPU, "--top-k", 3)
    assert in_force(server).startswith(
        "temperature 0.6 (model), top_k 3 (flag), top_p 0.95, min_p 0.05, "
        "repeat_penalty 1.5 (model), repeat_last_n 3 (model)"
    )
    assert "top_p is passed over" in server.log.read_text()
    assert "advises mirostat" in server.log.read_text()
    same = {"temperature": 0.6, "top_k": 3, "repeat_penalty": 1.5, "repeat_last_n": 3}
    assert sample_at(server) == sample_at(plain, **same) != sample_at(plain)
    assert sample_at(server, temperature=0.8, top_k=40, repetition_penalty=1) == sample_at(plain)


@pytest.mark.parametrize(
    ("config", "flags", "same"),
    [
        ({"temperature": 0.3, "top_k": 4, "min_p": None}, [], {"temperature": 0.3, "top_k": 4}),
        ({"do_sample": False, "temperature": 1.0}, [], {"temperature": 0}),
        ({"repetition_penalty": 0.5}, [], {"repetition_penalty": 0.5}),
        ({"repetition_penalty": 0.5}, ["--repeat-penalty", 2], {"repeat_penalty": 2}),
    ],
)
def test_a_folders_generation_config_gives_defaults(start_server, tmp_path, config, flags, same):
    folder = write_tiny_model("qwen3", tmp_path / "model")
    plain = start_server(folder, *CPU)
    (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    advised = start_server(folder, *CPU, *flags)
    assert sample_at(advised) == sample_at(plain, **same) != sample_at(plain)


def test_a_request_can_have_another_seed_or_a_random_one(start_puppet):
    puppet = start_puppet("-s", 7)
    assert len({sample(puppet, seed=seed) for seed in (None, 7, 8, -1, -1)}) == 4


def test_a_response_repeats_the_defaults_that_it_used(start_puppet):
    puppet = start_puppet("--temperature", 0.6, "--top-p", 0.95)
    reply = puppet.post("/v1/responses", **asking("/v1/responses", "a"))
    assert (reply["temperature"], reply["top_p"]) == (0.6, 0.95)


@pytest.mark.parametrize("path", ROUTES[:3])  # Anthropic's requires max_tokens.
def test_n_predict_limits_a_request_that_has_no_limit(start_puppet, path):
    puppet = start_puppet("-n", 21)
    for asked, length in [(None, 21), (3, 3), (30, 30)]:
        reply = puppet.post(path, **asking(path, "a", max_tokens=asked))
        assert reply["timings"]["predicted_n"] == length


def test_n_predict_can_lift_the_limit_of_completions(start_puppet):
    puppet = start_puppet("-n", -1, "-c", 128)
    reply = puppet.post("/v1/completions", prompt="a", ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 128


@pytest.mark.parametrize(
    ("flags", "fields", "seen"),
    [
        ([], {}, "True/low/kept"),
        (["-rea", "auto"], {}, "True/low/kept"),
        (["-rea", "off"], {}, "False/low/kept"),
        (["-rea", "on"], {"reasoning_effort": "none"}, "False/low/kept"),
        (["-rea", "off"], {"reasoning_effort": "high"}, "True/high/kept"),
        (["-rea", "off"], {"chat_template_kwargs": {"enable_thinking": 1, "x": 2}}, "1/low/2"),
    ],
)
def test_a_requests_variables_win_over_the_servers(start_puppet, tmp_path, flags, fields, seen):
    template = tmp_path / "template.jinja"
    template.write_text(  # Its prompt is short only if it sees what the message says.
        "{% set seen = enable_thinking ~ '/' ~ reasoning_effort ~ '/' ~ x %}"
        "{{ '<think>' if seen == messages[0].content else seen }}{{ messages[0].content }}"
    )
    variables = '{"enable_thinking": true, "reasoning_effort": "low", "x": "kept"}'
    puppet = start_puppet(
        "--chat-template-file", template, "--chat-template-kwargs", variables, *flags
    )

    def prompt_tokens(text):
        return puppet.post(ROUTES[1], **asking(ROUTES[1], text, **fields))["usage"]["prompt_tokens"]

    assert prompt_tokens(seen) < prompt_tokens(seen[:-1])
