"""Runs a server on loopback for the length of a test or a measurement."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

HOST = "127.0.0.1"


class ServerError(Exception):
    """A server could not be started."""


def free_port(wanted: int = 0) -> int:
    """`wanted`, provided that nothing else listens there; any free port if it is 0."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, wanted))
        except (OSError, OverflowError) as error:
            raise ServerError(f"port {wanted} is not available: {error}") from error
        return int(probe.getsockname()[1])


def request(port: int, path: str, body: object, timeout: float) -> tuple[int, bytes]:
    """POST `body` as JSON, or GET if it is None."""
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=timeout)) as connection:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()


def wait_until_healthy(server: subprocess.Popen[bytes], port: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if server.poll() is not None:
            raise ServerError(f"the server exited with status {server.returncode}")
        with contextlib.suppress(OSError, http.client.HTTPException):
            if request(port, "/health", None, timeout=2)[0] == 200:
                return
        time.sleep(0.05)
    raise ServerError(f"/health did not answer 200 within {timeout:g} s")


def stop(server: subprocess.Popen[bytes]) -> None:
    """End the server's whole process group, as the command may be a wrapper script."""
    for signum in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signum)
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(timeout=5)


@contextlib.contextmanager
def serving(
    command: str, model: Path, port: int, log: Path, timeout: float
) -> Iterator[subprocess.Popen[bytes]]:
    words = [
        word.replace("{model}", str(model)).replace("{port}", str(port))
        for word in shlex.split(command)
    ]
    with log.open("wb") as output:
        server = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    # The server has a session of its own, and would outlive a script that SIGTERM simply ended.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        wait_until_healthy(server, port, timeout)
        yield server
    finally:
        stop(server)
        signal.signal(signal.SIGTERM, previous)
