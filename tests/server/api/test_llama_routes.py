"""llama-server's own routes."""

import json

import pytest

from tests.server.conftest import FIM, asking, eventually


def events(puppet, path, **body):
    text = puppet.http.post(path, json=body | {"stream": True}).raise_for_status().text
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def test_openais_routes_need_no_v1(puppet):
    assert puppet.http.get("/models").json()["data"][0]["id"] == "puppet.gguf"
    reply = puppet.post("/chat/completions", **asking("/v1/chat/completions", "a"))
    assert reply["system_fingerprint"] == puppet.http.get("/props").json()["build_info"]
    assert puppet.post("/responses", **asking("/v1/responses", "a"))["object"] == "response"


def test_a_completion_is_the_same_whole_streamed_and_from_v1(puppet):
    body = {"prompt": "Once", "n_predict": 6, "seed": 1, "ignore_eos": True}
    whole = puppet.post("/completion", **body, n_probs=2, return_tokens=True)
    assert whole["content"] == puppet.post("/v1/completions", **body)["choices"][0]["text"]
    assert (whole["stop_type"], whole["tokens_predicted"], whole["truncated"]) == (
        "limit",
        6,
        False,
    )
    rows = whole["completion_probabilities"]
    assert [row["id"] for row in rows] == whole["tokens"]
    assert {len(row["top_logprobs"]) for row in rows} == {2}
    *parts, last = events(puppet, "/completion", **body)
    assert "".join(part["content"] for part in parts) == whole["content"]
    assert [part["tokens"][0] for part in parts] == whole["tokens"]
    assert last["stop"] and last["timings"]["predicted_n"] == 6


def test_prompts_may_be_mixed_or_several_and_fields_chosen(puppet):
    def prompts(prompt):
        fields = ["tokens_evaluated", "timings/predicted_n", "absent"]
        return puppet.post("/completion", prompt=prompt, n_predict=0, response_fields=fields)

    assert prompts([5, "a", 6]) == {"tokens_evaluated": 3, "timings/predicted_n": 0}
    assert [reply["tokens_evaluated"] for reply in prompts([[5], [5, 6]])] == [1, 2]


def test_infill_puts_other_files_first(puppet):
    body = {"input_prefix": "a", "prompt": "b", "input_suffix": "<|fim_middle|>", "n_predict": 1}
    extra = [{"filename": "x.h", "text": "int x;"}]
    prefix, suffix, middle, file = FIM
    reply = puppet.post("/infill", **body, input_extra=extra)
    assert reply["prompt"].endswith(
        f"{file}x.h\nint x;{file}file\n{prefix}ab{suffix}{middle}{middle}"
    )
    puppet.post("/infill", 400, **body, input_extra=[{"filename": "x.h"}])


def test_n_indent_ends_a_reply_at_a_line_that_is_indented_less(puppet):
    grammar = r'root ::= "a\n  b\n\n c\nd"'
    reply = puppet.post("/completion", prompt="a", grammar=grammar, n_indent=2)
    assert (reply["content"], reply["stop_type"]) == ("a\n  b\n\n ", "limit")


def test_apply_template_shows_the_prompt_that_is_counted(puppet):
    body = asking("/v1/chat/completions", "Hello")
    prompt = puppet.post("/apply-template", **body)["prompt"]
    assert "Hello" in prompt and prompt.endswith("assistant\n")
    counted = puppet.post("/chat/completions/input_tokens", **body)["input_tokens"]
    assert counted == puppet.post("/chat/completions", **body)["usage"]["prompt_tokens"]


def test_progress_runs_from_the_cached_tokens_to_the_whole_prompt(start_puppet):
    puppet = start_puppet("-ub", 64)

    def progress(path, length):
        chunks = events(puppet, path, prompt=[5] * length, max_tokens=1, return_progress=True)
        reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
        assert {report["total"] for report in reports} == {length}
        return [report["processed"] for report in reports]

    assert progress("/completion", 150) == [0, 64, 128, 150]
    assert progress("/v1/completions", 200) == [128, 192, 200]


def test_slots_show_no_text(start_puppet):
    puppet = start_puppet("-np", 1)
    body = asking("/v1/completions", "secret", n=128, max_tokens=1000, stream=True)
    with puppet.http.stream("POST", "/v1/completions", json=body):
        text = eventually(lambda: "n_decoded" in (t := puppet.http.get("/slots").text) and t)
    assert "secret" not in text and json.loads(text)[0]["is_processing"]
    assert start_puppet("--no-slots").http.get("/slots").status_code == 501


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        (
            "llama3",
            "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "command-r",
            "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>Hi<|END_OF_TURN_TOKEN|>"
            "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
        ),
    ],
)
def test_a_named_template_shows_in_a_verbose_reply(start_puppet, name, prompt):
    puppet, path = start_puppet("--chat-template", name, "-v"), "/chat/completions"
    assert puppet.post(path, **asking(path, " Hi "))["__verbose"]["prompt"].endswith(prompt)
    assert "__verbose" not in puppet.post(path, **asking(path, "Hi", verbose=False))


def test_a_template_is_told_the_date(with_template):
    puppet = with_template("{{ date_string }}|{{ strftime_now('%d %b %Y') }}|{{ messages }}")
    given, now, _ = puppet.post("/apply-template", **asking("", "a"))["prompt"].split("|")
    assert given == now


def test_a_text_in_an_object_of_biases_stands_for_its_tokens(puppet):
    reply = puppet.post("/completion", prompt="a", n_predict=3, logit_bias={"Q": 100})
    assert reply["content"] == "QQQ"
