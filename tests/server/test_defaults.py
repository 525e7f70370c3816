"""Flags that stand in for the fields that a request leaves out."""

import pytest

from tests.server.conftest import ROUTES, asking

# A field, its flag, a value that changes the reply, and the value without the flag.
SAMPLING = [
    ("temperature", "--temp", 0.1, 1),
    ("top_k", "--top-k", 2, 0),
    ("top_p", "--top-p", 0.1, 1),
    ("min_p", "--min-p", 0.9, 0),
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
        "{{ '<think>' if seen == messages[0].content else seen }}"
    )
    variables = '{"enable_thinking": true, "reasoning_effort": "low", "x": "kept"}'
    puppet = start_puppet(
        "--chat-template-file", template, "--chat-template-kwargs", variables, *flags
    )

    def prompt_tokens(text):
        return puppet.post(ROUTES[1], **asking(ROUTES[1], text, **fields))["usage"]["prompt_tokens"]

    assert prompt_tokens(seen) < prompt_tokens("something else")
