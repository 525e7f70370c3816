"""What an operator sees: the log, timings, metrics, tenants and draining."""

import json
import re
from pathlib import Path

import pytest

from tests.server.conftest import ROUTES, asking, eventually

LONG = "Once upon a time there was a lamp. " * 12
TIMED = {"cache_n"} | {
    f"{phase}_{figure}"
    for phase in ("prompt", "predicted")
    for figure in ("n", "ms", "per_token_ms", "per_second")
}


def events(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def cached_tokens(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("path", ROUTES)
def test_each_request_has_one_line_in_the_log(puppet, path):
    puppet.post(path, **asking(path, LONG))
    for stream in (False, True):
        response = puppet.http.post(path, json=asking(path, LONG, stream=stream))
        name = response.headers["x-request-id"]
        assert f'"id":"{name}"' in response.text
        line = puppet.logged(name)
        assert (line["route"], line["status"], line["finish"]) == (path, "200", "length")
        assert line["generated"] == "4"
        assert int(line["cached"]) == (int(line["prompt"]) - 1) // 64 * 64 > 0
        assert float(line["prompt_per_second"]) > 0 < float(line["generated_per_second"])
    refused = puppet.http.post(path, json=asking(path, LONG * 100))
    assert puppet.logged(refused.headers["x-request-id"])["code"] == "context_length_exceeded"
    assert puppet.log.read_text().count(" id=") == 4  # And none for /health.


def test_neither_keys_nor_prompts_reach_the_log(start_puppet, tmp_path):
    secret = "s3cr3t"
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% set m = messages[0].content %}{{ raise_exception(m) if 'raise' in m }}"
        "{{ m | attr(m) | list | first + 1 if 'fail' in m }}{{ m }}"
    )
    puppet = start_puppet("--api-key", f"{secret}-key", "--chat-template-file", template)
    nested = json.loads("[" * 100 + "]" * 100)
    statuses = []
    for key in (f"{secret}-wrong", f"{secret}-key"):
        puppet.http.headers.update({"Authorization": f"Bearer {key}", "X-Request-Id": secret})
        for path in (*ROUTES, "/tokenize", "/nothing", f"/v1/models/{secret}"):
            for body in (
                asking(path, secret, model=secret, cache_salt=secret, stop=secret, echo=True),
                asking(path, secret, stream=True),
                asking(path, f"raise {secret}"),
                asking(path, f"fail {secret}"),
                asking(path, secret * 5000),
                asking(path, secret, temperature=secret),
                asking(
                    path,
                    secret,
                    response_format={"type": "json_object", "schema": {"$ref": secret}},
                ),
                {"extra": {secret: nested}},
            ):
                response = puppet.http.post(path, params={"key": secret}, json=body)
                statuses.append(response.status_code)
            statuses.append(puppet.http.post(path, content=f'{{"{secret}').status_code)
        statuses.append(puppet.http.request(secret.upper(), "/").status_code)
    assert set(statuses) == {200, 400, 401, 404, 405}
    eventually(lambda: puppet.log.read_text().count(" id=") == len(statuses))
    assert secret not in puppet.log.read_text().lower()


def test_the_log_names_a_missing_route_and_a_wrong_field(puppet):
    def line(response):
        name = response.headers["x-request-id"]
        puppet.logged(name)
        return re.search(f"{name} (.*) total_ms", puppet.log.read_text())[1]

    for sent, shown in {
        "/v1/moderations?key=k": '"/v1/moderations"',
        "/a%0Ab%22%1B[2J%FF": r'"/a\nb\"\x1b[2J\xff"',
        "/" + "a" * 5000: '"/' + "a" * 199 + '"...',
    }.items():
        assert line(puppet.http.get(sent)).endswith(f"status=404 code=unknown_url path={shown}")
    for path in ROUTES:
        refusal = puppet.http.post(path, json=asking(path, "a", top_p=7))
        assert line(refusal).endswith('status=400 param="top_p"')


def test_props_tell_the_context_and_the_defaults_in_force(start_puppet):
    sampling = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25, "seed": 3}
    sampling |= {"repeat_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": -1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    http = start_puppet(*flags, "-n", 9, "-c", 320, "-np", 3, "--api-key", "k").http
    assert http.get("/props").status_code == 401
    props = http.get("/props", headers={"x-api-key": "k"}).json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], props["total_slots"]) == (320, 3)
    assert settings["params"].items() >= (sampling | {"max_tokens": 9, "n_predict": 9}).items()


@pytest.mark.parametrize("path", ROUTES[:2])
def test_timings_are_llama_servers(puppet, path):
    puppet.post(path, **asking(path, LONG))
    reply = puppet.post(path, **asking(path, LONG, n=2))
    timings, usage = reply["timings"], reply["usage"]
    assert timings.keys() == TIMED
    assert timings["cache_n"] == cached_tokens(usage) > 0
    assert timings["cache_n"] + timings["prompt_n"] == usage["prompt_tokens"]
    assert timings["predicted_n"] == 8
    for phase, tokens in [("prompt", timings["prompt_n"]), ("predicted", 8 - 2)]:
        each = timings[f"{phase}_ms"] / tokens
        assert timings[f"{phase}_per_token_ms"] == pytest.approx(each)
        assert timings[f"{phase}_per_second"] == pytest.approx(1000 / each)
    for with_usage in (False, True):
        body = asking(path, LONG, n=2, stream=True, stream_options={"include_usage": with_usage})
        *others, last = events(puppet.http.post(path, json=body).text)
        assert (last["timings"]["predicted_n"], last["timings"]["cache_n"]) == (
            8,
            timings["cache_n"],
        )
        assert not any("timings" in chunk for chunk in others)


def test_first_tokens_alone_have_no_rate(puppet):
    timings = puppet.post("/v1/completions", prompt="a", max_tokens=1, n=4)["timings"]
    assert (timings["predicted_n"], timings["predicted_per_second"]) == (4, 0)


def test_timings_of_no_tokens_are_numbers(puppet):
    timings = puppet.post("/v1/completions", prompt="a", max_tokens=0)["timings"]
    assert [value for name, value in timings.items() if name.startswith("predicted")] == [0] * 4


@pytest.mark.parametrize("path", ROUTES[2:])
def test_the_other_dialects_have_timings_too(puppet, path):
    assert puppet.post(path, **asking(path, "a"))["timings"].keys() == TIMED
    body = asking(path, "a", stream=True)
    assert events(puppet.http.post(path, json=body).text)[-1]["timings"].keys() == TIMED


@pytest.mark.parametrize(
    "keys", ["a%41b,two", "a%41b, two, ", "a%41b\ntwo\n", "\ufeffa%41b\r\n\r\ntwo\r"], ids=ascii
)
def test_keys_work_as_people_list_them(start_puppet, monkeypatch, keys):
    monkeypatch.setenv("TESSERA_API_KEY", keys)
    client = start_puppet().http
    statuses = [
        client.get("/v1/models", headers={"x-api-key": key}).status_code
        for key in ("a%41b", "two", "a", "")
    ]
    assert statuses == [200, 200, 401, 401]


@pytest.mark.parametrize("path", ROUTES)
def test_cache_salt_keeps_prefixes_apart(puppet, path):
    def hits():
        replies = [puppet.post(path, **asking(path, LONG, cache_salt=s)) for s in (None, "a", "b")]
        return [cached_tokens(reply["usage"]) > 0 for reply in replies]

    assert hits() == [False] * 3
    assert hits() == [True] * 3
    for salt in (7, "s" * 1025):
        assert (
            "cache_salt"
            in puppet.post(path, 400, **asking(path, "a", cache_salt=salt))["error"]["message"]
        )


@pytest.mark.parametrize("path", ROUTES)
def test_keys_keep_prefixes_apart(start_puppet, path):
    puppet = start_puppet("--api-key", "a,b,c")

    def hits(bearer, plain="", salt=None):
        puppet.http.headers.update({"Authorization": f"Bearer {bearer}", "x-api-key": plain})
        reply = puppet.post(path, **asking(path, LONG, cache_salt=salt))
        return cached_tokens(reply["usage"]) > 0

    assert [hits("a", "b"), hits("a"), hits("b"), hits("a", salt="s")] == [False] * 4
    assert [hits("b", "a"), hits("a", "a"), hits("wrong", "b"), hits("a", salt="s")] == [True] * 4
    assert not hits("c", "wrong")
    # Nor does a salt that spells out what the server puts before it.
    assert not any(hits("a", salt=salt) for salt in ("2,3,", "2,3,:"))


def test_histograms_and_cache_hits_count_sequences(puppet):
    for _ in range(3):
        puppet.post("/v1/completions", **asking("/v1/completions", LONG))
    metrics = puppet.metrics()
    assert metrics["tessera_time_to_first_token_seconds_count"] == 3
    assert metrics["tessera_queue_wait_seconds_count"] == 3
    assert metrics["tessera_inter_token_seconds_count"] == 9
    assert (
        metrics["tessera_time_to_first_token_seconds_sum"]
        > metrics["tessera_queue_wait_seconds_sum"]
        > 0
    )
    assert (metrics["tessera_cache_lookups_total"], metrics["tessera_cache_hits_total"]) == (3, 2)


def test_gauges_follow_a_busy_server(start_puppet):
    puppet = start_puppet("-np", 1)
    body = asking("/v1/completions", "a", n=128, max_tokens=4000, stream=True)
    with puppet.http.stream("POST", "/v1/completions", json=body) as response:
        metrics = eventually(lambda: (m := puppet.metrics())["vllm:num_requests_running"] and m)
        assert metrics["vllm:num_requests_waiting"] == metrics["tessera_sequences_queued"] > 0
        assert metrics["vllm:kv_cache_usage_perc"] == metrics["tessera_kv_pages_used"] / 64 > 0
    assert puppet.logged(response.headers["x-request-id"])["finish"] == "cancelled"
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    eventually(lambda: not any(puppet.metrics()[f"vllm:{name}"] for name in gauges))


def test_the_dashboard_and_the_manual_name_real_metrics(puppet):
    exported = {name.partition("{")[0] for name in puppet.metrics()}
    root = Path(__file__).parents[2]
    dashboard = json.loads((root / "deploy/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [v["query"] for v in dashboard["templating"]["list"] if v["type"] == "query"]
    for query in queries:
        names = set(re.findall(r"[\w:]+(?=\{)|(?:tessera_|vllm:)\w+", query))
        assert names and names <= exported, query
    manual = (root / "docs/guide/operating.md").read_text()
    documented = re.findall(r"`((?:tessera_|vllm:)\w+)`", manual)
    assert set(documented) == {re.sub("_(bucket|sum|count)$", "", name) for name in exported}


ENDLESS = asking("/v1/completions", "a", prompt=["a"] * 16, n=128, max_tokens=4000, stream=True)


def test_a_draining_server_sends_new_requests_elsewhere(launch):
    puppet = launch()
    process, client = puppet.process, puppet.http
    with client.stream("POST", "/v1/completions", json=ENDLESS):
        process.terminate()
        eventually(lambda: client.get("/health").status_code == 503)
        for path in ROUTES:
            refusal = client.post(path, json=asking(path, "a"))
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert client.get("/metrics").status_code == 200  # This connection then stays open.
        assert process.poll() is None
    assert process.wait(300) == 0


def test_a_drain_ends_with_its_period(launch):
    puppet = launch("--drain-timeout", 1)
    process, client = puppet.process, puppet.http
    with client.stream("POST", "/v1/completions", json=ENDLESS) as response:
        process.terminate()
        last = events(response.read().decode())[-1]
    assert last["error"]["code"] == "shutting_down"
    assert process.wait(300) == 0


def test_mlock_locks_the_model_or_says_why_not(launch):
    puppet = launch("--mlock", "--no-warmup")
    with open(f"/proc/{puppet.process.pid}/status") as status:
        (locked,) = [int(line.split()[1]) for line in status if line.startswith("VmLck")]
    assert (locked > 0) != ("--mlock failed" in puppet.log.read_text())
