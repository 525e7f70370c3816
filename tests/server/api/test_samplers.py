"""DRY, XTC, typical_p and top_n_sigma, from a request or a flag to the reply."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.api.test_fields import letters, tokens_of
from tests.server.conftest import ROUTES, Puppet, asking

COMPLETIONS = ROUTES[0]


def spelled(puppet, prompt, bias, **fields):
    ids = dict(zip(letters(puppet, bias), bias.values(), strict=True))
    tokens = tokens_of(puppet, prompt=letters(puppet, prompt), logit_bias=ids, **fields)
    return "".join(puppet.model.vocab[token] for token in tokens)


@pytest.mark.parametrize(
    ("prompt", "fields", "reply"),
    [
        ("x", {"max_tokens": 4}, "aaab"),
        ("qrsaqrs", {}, "b"),
        ("qrsaqrs", {"dry_allowed_length": 4}, "a"),
        ("qrsaqrs", {"dry_penalty_last_n": 5}, "a"),
        ("qrsaqrs", {"dry_penalty_last_n": 0}, "a"),
        ("qrsa" + "xyz" * 30 + "qrs", {}, "a"),
        ("qrsa" + "xyz" * 30 + "qrs", {"dry_penalty_last_n": -1}, "b"),
        ("q:saq:s", {}, "a"),
        ("q:saq:s", {"dry_sequence_breakers": []}, "b"),
        ("qrsaqrs", {"dry_sequence_breakers": ["a"]}, "a"),
        ("qzsaqzs", {"dry_sequence_breakers": ["qz"]}, "a"),
        ("qzsaqzs", {"dry_sequence_breakers": ["zq"]}, "b"),
    ],
)
def test_dry_penalises_what_would_extend_a_repetition(puppet, prompt, fields, reply):
    fields = {"dry_multiplier": 60, "max_tokens": 1} | fields
    assert spelled(puppet, prompt, {"a": 100, "b": 70}, **fields) == reply


def test_flags_set_the_defaults_and_requests_override_them(start_puppet):
    flags = "--dry-multiplier 60 --dry-base 2 --dry-allowed-length 3 --dry-penalty-last-n -1"
    flags += r" --dry-sequence-breaker \n --dry-sequence-breaker ; --top-nsigma 50 --typical 0.99"
    puppet = start_puppet(*flags.split(), "--xtc-probability", 0.5, "--xtc-threshold", 0.75)
    params = puppet.http.get("/props").json()["default_generation_settings"]["params"]
    expected = {"dry_multiplier": 60, "dry_base": 2, "dry_allowed_length": 3, "top_n_sigma": 50}
    expected |= {"dry_penalty_last_n": -1, "dry_sequence_breakers": ["\n", ";"], "typical_p": 0.99}
    expected |= {"xtc_probability": 0.5, "xtc_threshold": 0.75}
    assert params | expected == params
    assert spelled(puppet, "x", {"a": 100, "b": 70}, max_tokens=5) == "aaaab"
    assert spelled(puppet, "x", {"a": 100, "b": 70}, dry_multiplier=0) == "aaaaaa"


@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 1.5},
        {"xtc_threshold": -1},
        {"top_n_sigma": "1"},
        {"dry_allowed_length": 513},
        {"dry_sequence_breakers": "a"},
        {"dry_sequence_breakers": ["a"] * 65},
    ],
)
def test_a_bad_value_is_refused(puppet, fields):
    body = asking(COMPLETIONS, "a", dry_multiplier=1, **fields)
    assert puppet.post(COMPLETIONS, 400, **body)["error"]["param"] == next(iter(fields))


def test_each_changes_a_reply_which_neither_a_batch_nor_drafts_change(
    start_server, synth_model, targets
):
    settings = [
        {},
        {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_penalty_last_n": -1},
        {"xtc_probability": 0.3, "xtc_threshold": 0.05},
        {"typical_p": 0.4},
        {"top_n_sigma": 0.1},
    ]
    few = dict.fromkeys(range(70, 76), 100)
    body = {"prompt": [70, 71, 72] * 5, "max_tokens": 80, "seed": 3, "logit_bias": few}
    body |= {"temperature": 1, "logprobs": 1, "min_p": 0}

    def start(kind):
        flags = (*targets[0].flags, "-t", 1, "--spec-type", kind)
        return Puppet(start_server(synth_model("tiny-llama"), *flags), None)

    plain, drafting = start("none"), start("ngram-simple")
    alone = [plain.post(COMPLETIONS, **body | own)["choices"][0] for own in settings]
    assert len({choice["text"] for choice in alone}) == len(settings)

    def with_drafts(own, choice):
        prediction = {"type": "content", "content": choice["text"]}
        return drafting.post(COMPLETIONS, **body | own, prediction=prediction)

    with ThreadPoolExecutor(len(settings)) as pool:
        together = list(pool.map(with_drafts, settings, alone))
    assert [reply["choices"][0] for reply in together] == alone
    assert all(reply["timings"]["draft_n_accepted"] > 0 for reply in together)
