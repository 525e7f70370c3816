"""The server when its standard error is closed, full or abandoned."""

import contextlib
import fcntl
import os
import re
import socket
import subprocess

import pytest

from bench.serving import HOST, free_port, request, wait_until_healthy

COMPLETION = {"prompt": "a", "max_tokens": 1}


@pytest.fixture
def serve(tessera, puppet_model):
    """serve(redirections, stderr) is a healthy server's process and port."""
    with contextlib.ExitStack() as stack:

        def start(redirections="", stderr=None):
            port = free_port()
            words = [tessera, "serve", "-m", puppet_model.path, "--port", port, "--device", "cpu"]
            shell = ["sh", "-c", f'exec "$@" -t 1 -c 256 {redirections}', "sh"]
            process = stack.enter_context(
                subprocess.Popen([*shell, *map(str, words)], stderr=stderr)
            )
            stack.callback(process.kill)
            wait_until_healthy(process, port, 300)
            return process, port

        yield start


@pytest.fixture
def full_pipe():
    """Its two ends, as files."""
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "wb", buffering=0) as writer:
        writer.write(b"\n" * fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096))
        yield reader, writer


@pytest.mark.parametrize("closed", [">&- 2>&-", "<&- >&- 2>&-", "<&- 2>&-"])
def test_no_log_line_reaches_a_client(serve, closed):
    process, port = serve(closed)
    assert os.readlink(f"/proc/{process.pid}/fd/2") == os.devnull
    with socket.create_connection((HOST, port), 300) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nConnection: close\r\n\r\n")
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 200") and b"route=" not in reply


def test_a_pipe_that_nobody_reads_stops_neither_requests_nor_the_exit(serve, full_pipe):
    process, port = serve(stderr=full_pipe[1])
    assert [request(port, "/v1/completions", COMPLETION, 300)[0] for _ in range(3)] == [200] * 3
    process.terminate()
    assert process.wait(300) == 0


def test_nor_the_exit_after_a_failure(tessera, full_pipe):
    command = [tessera, "serve", "-m", "absent.gguf", "--device", "cpu", "--port", "0"]
    assert subprocess.run(command, stderr=full_pipe[1], timeout=300).returncode == 1


def test_a_reader_that_leaves_does_no_harm(serve, full_pipe):
    reader, writer = full_pipe
    _, port = serve(stderr=writer)
    reader.close()
    assert request(port, "/v1/completions", COMPLETION, 300)[0] == 200


def test_a_reader_that_returns_gets_the_last_lines_and_a_count_of_the_rest(serve, full_pipe):
    reader, writer = full_pipe
    process, port = serve(stderr=writer)
    writer.close()
    asked = 5000
    with socket.create_connection((HOST, port), 300) as connection:
        replies = connection.makefile("rb")
        for _ in range(asked):
            connection.sendall(b"HEAD /v1/models HTTP/1.1\r\n\r\n")
            while replies.readline().strip():
                pass
    log = b""
    while b"dropped" not in log:
        log += reader.readline()
    process.terminate()
    log += reader.read()
    dropped = sum(map(int, re.findall(rb"dropped (\d+) lines", log)))
    kept = log.count(b"route=/v1/models")
    assert 4000 < kept < asked <= kept + dropped
    assert b"finishing the requests" in log.splitlines()[-1]
