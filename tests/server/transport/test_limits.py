"""Clients that are too slow, too many or ask too much; and the soak test, briefly."""

import contextlib
import http.client
import re
import resource
import select
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench.serving import HOST, free_port, serving
from bench.soak_clients import wire
from tests.server.conftest import REPLIES, asking, eventually

REQUEST = wire("/v1/completions", {"prompt": "a", "max_tokens": 1, "padding": "x" * 3000})
BODY_START = REQUEST.index(b"{")


def connect(puppet, sent=b""):
    connection = socket.create_connection((HOST, puppet.port), timeout=300)
    connection.sendall(sent)
    return connection


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    response.read()
    return response


@pytest.mark.parametrize("start", [REQUEST.index(b"\n") + 1, BODY_START], ids=["head", "body"])
def test_a_trickle_times_out(start_puppet, start):
    with connect(start_puppet("--timeout", 1), REQUEST[:start]) as connection:
        for _ in range(1000):
            if select.select([connection], [], [], 0.2)[0]:
                break
            connection.sendall(b"x")
        else:
            pytest.fail("the server waited as long as bytes came")
        assert answer(connection).status == 408


def test_a_slow_upload_that_keeps_going_is_served(start_puppet):
    sent = wire("/v1/completions", {"prompt": "a", "max_tokens": 1, "padding": "x" * 100_000})
    with connect(start_puppet("--timeout", 3)) as connection:
        for at in range(0, len(sent), 4096):
            connection.sendall(sent[at : at + 4096])
            time.sleep(0.15)
        assert answer(connection).status == 200


def test_a_reader_that_stalls_loses_its_request(start_puppet):
    puppet = start_puppet("-to", 1)
    body = asking("/v1/completions", ["a"] * 16, n=128, max_tokens=4000, logprobs=20, stream=True)
    with connect(puppet, wire("/v1/completions", body)):
        assert puppet.logged("/v1/completions")["finish"] == "cancelled"
        eventually(lambda: puppet.metrics()["tessera_kv_pages_used"] == 0)


def test_a_refusal_ends_without_waiting_for_the_body(start_puppet):
    puppet = start_puppet("--api-key", "k", "--timeout", 1000)
    with connect(puppet, REQUEST[: BODY_START + 1]) as connection:
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 401")


def test_no_path_overflows_a_small_stack(start_puppet):
    usual = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, usual[1]))  # The server's threads take it.
    try:
        puppet = start_puppet()
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, usual)
    for path in ("/" + "a" * 8000, "/a%0Ab"):
        assert puppet.post(path, 404)["error"]["code"] == "unknown_url"


@pytest.mark.parametrize("announced", [False, True])
def test_a_huge_body_is_refused_once_and_in_its_dialect(puppet, announced):
    size = 17 << 20
    framing = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % size + b" " * size
    if announced:
        framing = b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % size
    with connect(puppet, b"POST /v1/messages HTTP/1.1\r\n" + framing) as connection:
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 413") and b'{"type":"error"' in reply
    assert puppet.logged("status=413")["route"] == "/v1/messages"


def test_headers_that_change_nothing_are_passed_over(puppet):
    body = asking("/v1/completions", "a", stream=True)
    headers = {"Range": "bytes=0-9", "Content-Encoding": "identity"}
    assert puppet.http.post("/v1/completions", json=body, headers=headers).text.endswith(
        "[DONE]\n\n"
    )


def test_a_huge_header_is_named(puppet):
    refusal = puppet.http.get("/health", headers={"Cookie": "a" * 9000})
    assert refusal.status_code == 400 and "8192 bytes" in refusal.json()["error"]["message"]


def test_an_old_client_gets_a_stream_without_chunks(puppet):
    sent = wire("/v1/completions", asking("/v1/completions", "a", stream=True))
    with connect(puppet, sent.replace(b"HTTP/1.1", b"HTTP/1.0")) as connection:
        body = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert body.startswith(b"data: {") and body.endswith(b"[DONE]\n\n")


def test_pipelined_requests_are_all_answered(puppet):
    with connect(puppet, REQUEST * 2 + b"GET /nothing HTTP/1.1\r\n\r\n") as connection:
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 2


def test_health_and_metrics_answer_when_every_connection_is_taken(puppet):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= hard < 5000:
        pytest.skip("needs 5,000 open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        for _ in range(4096):
            connection = stack.enter_context(connect(puppet, b"GET /health HTTP/1.1\r\n\r\n"))
            assert answer(connection).status == 200
        refusal = puppet.http.post("/v1/completions", json={"prompt": "a"})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert [puppet.http.get(path).status_code for path in ("/health", "/metrics")] == [200] * 2
    eventually(lambda: puppet.http.post("/v1/completions", json={"prompt": "a"}).is_success)


def test_a_prompt_is_counted_only_while_that_helps(puppet):
    def refusal(digits):
        return puppet.post("/v1/completions", 400, prompt="7" * digits)["error"]["message"]

    assert re.search(r"resulted in 500[01] tokens", refusal(5000))
    assert "resulted in more than" in refusal(300_000)


def test_text_that_is_no_prompt_is_bounded_too(puppet):
    huge = "~" * (2**22 + 1)
    for path, body in (
        ("/tokenize", {"content": huge}),
        ("/v1/messages/count_tokens", asking("/v1/messages", huge)),
        ("/v1/completions", {"prompt": "a", "logit_bias": [[huge, 1]]}),
    ):
        assert "at most 4194304 tokens" in puppet.post(path, 400, **body)["error"]["message"]
    tokens = [puppet.model.vocab.index(REPLIES["calls"])] * (2**26 // len(REPLIES["calls"]) + 1)
    assert "64 MiB" in puppet.post("/detokenize", 400, tokens=tokens)["error"]["message"]


def test_many_threads_share_a_few_arenas(tessera, synth_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "128")  # What glibc allows on 16 cores.
    port = free_port()
    command = f"{shlex.quote(str(tessera))} serve -m {{model}} --port {{port}} --device cpu"
    with contextlib.ExitStack() as stack:
        log = tmp_path / "log"
        server = stack.enter_context(serving(command, synth_model("tiny-llama"), port, log, 300))
        for _ in range(40):
            connection = stack.enter_context(socket.create_connection((HOST, port), 300))
            connection.sendall(REQUEST)
            assert connection.recv(12) == b"HTTP/1.1 200"
        maps = Path(f"/proc/{server.pid}/maps").read_text()
    # An arena reserves 64 MiB on a multiple of that, and the unused end stays inaccessible.
    ends = re.findall(r"^\w+-(\w+) ---p 0+ 00:00", maps, re.M)
    assert 0 < sum(int(end, 16) % (64 << 20) == 0 for end in ends) <= 8


def test_short_soak(tessera, pytestconfig):
    command = [sys.executable, "-m", "bench.soak", "--tessera", tessera, "--requests", "400"]
    # The allocator is still warming up; the full soak judges memory.
    command += ["--growth", "inf"]
    subprocess.run(
        [*command, "--", "--device", "cpu", "-t", "1"], cwd=pytestconfig.rootpath, check=True
    )
