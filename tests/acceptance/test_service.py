"""Health, model list, metrics, tokenizer endpoints and HTTP transport."""

import http.client
import json
import re

import pytest
from harness import COMPLETIONS, HOST, Process, conform, events, loads, request_head
from openai.types import Model

pytestmark = pytest.mark.service

SAMPLE = re.compile(r"([a-zA-Z_:][\w:]*(?:\{.*\})?) +(\S+)(?: +-?\d+)?")


def test_health_is_503_until_ready(server):
    assert set(server.startup_statuses[:-1]) <= {503}
    assert loads(server.http.get("/health").content)["status"] == "ok"


def test_model_list(server):
    listing = loads(server.http.get("/v1/models").content)
    assert listing["object"] == "list"
    (entry,) = listing["data"]
    assert conform(Model, entry)["id"] == server.complete(max_tokens=1)["model"]


def test_metrics_count_generated_tokens(server):
    def scrape():
        response = server.http.get("/metrics").raise_for_status()
        assert response.headers["content-type"].startswith("text/plain")
        rows = [row for row in response.text.splitlines() if row and not row.startswith("#")]
        samples = [SAMPLE.fullmatch(row) for row in rows]
        assert all(samples), rows
        return {sample[1]: float(sample[2]) for sample in samples}

    before = scrape()
    server.complete(**server.plain(37))
    growth = {name: value - before.get(name, 0) for name, value in scrape().items()}
    assert any("_total" in name and grown == 37 for name, grown in growth.items()), growth


def test_tokenize_round_trip(server):
    content = 'Tabs\tand  spaces,\r\n"quotes", \\, \0, naïve, 東京, 🧬.'
    tokens = server.tokenize(content)
    assert server.detokenize(tokens) in (content, " " + content)  # SentencePiece adds a space
    pieces = server.tokenize(content, with_pieces=True)
    assert [entry["id"] for entry in pieces] == tokens
    spelled = [entry["piece"] for entry in pieces]
    joined = b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in spelled)
    assert joined.decode() in (content, " " + content)
    assert server.tokenize("") == []


def test_one_connection_serves_streamed_chunked_and_plain_requests(server):
    headers = {"Content-Type": "application/json"}
    body = json.dumps(server.body(COMPLETIONS)).encode()
    streamed = json.dumps(server.body(COMPLETIONS, stream=True)).encode()
    connection = http.client.HTTPConnection(HOST, server.process.port, timeout=server.patience)
    connection.connect()
    first_socket = connection.sock
    for content, parse in ((body, loads), (iter([body[:9], body[9:]]), loads), (streamed, events)):
        assert connection.sock is first_socket, "the connection was not kept alive"
        connection.request("POST", COMPLETIONS, content, headers)
        response = connection.getresponse()
        assert response.status == 200 and parse(response.read())
    connection.close()


def test_expect_100_continue(server):
    """curl waits for this before it sends a large body."""
    body = json.dumps(server.body(COMPLETIONS)).encode()
    with server.connect() as connection, connection.makefile("rb") as reader:
        length = f"Content-Length: {len(body)}"
        connection.sendall(request_head(COMPLETIONS, length, "Expect: 100-continue"))
        assert reader.readline().split()[1] == b"100"
        connection.sendall(body)
        http.client.parse_headers(reader)
        assert reader.readline().split()[1] == b"200"


def test_truncated_model_file_is_a_clean_exit(pytestconfig, command, model, tmp_path):
    broken = tmp_path / "broken.gguf"
    with open(model.path, "rb") as file:
        broken.write_bytes(file.read(2000))
    process = Process(command, broken, 512, 1, tmp_path / "log")
    try:
        assert process.child.wait(pytestconfig.option.patience) > 0  # negative: killed by a signal
    finally:
        process.kill()
    assert process.log_tail().strip(), "no message says why"
