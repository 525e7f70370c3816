"""The clients of the soak test: honest ones that check their replies, and careless ones."""

from __future__ import annotations

import contextlib
import http.client
import json
import random
import socket
import string
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bench.serving import HOST, request

Json = dict[str, Any]

PATIENCE = 300  # Seconds after which a wait counts as a hang.
STALL_SECONDS = 10  # The server's --timeout.
SCORED_TOKENS = 40
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

BAD_BODIES = [
    b"",
    b"[]",
    b'{"prompt": "cut off',
    b'{"prompt": "\xff\xfe"}',
    b'{"prompt": ' + b"[" * 100 + b"]" * 100 + b"}",
    b'{"prompt": [-1], "messages": 7, "input": 7}',
    b'{"prompt": "a", "n": 1000000}',
    b'{"prompt": "a", "temperature": "hot"}',
    b'{"prompt": "a", "cache_salt": 7}',
    json.dumps({"prompt": "a", "stop": ["b"] * 1000}).encode(),
    json.dumps({"prompt": "a", "response_format": {"type": "json_schema"}}).encode(),
]
BAD_REQUESTS = [
    b"NONSENSE\r\n\r\n",
    b"GET /nothing HTTP/1.1\r\n\r\n",
    b"DELETE /v1/models HTTP/1.1\r\n\r\n",
    b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n",
    b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    b"GET /health HTTP/1.1\r\nX: " + b"x" * 20000 + b"\r\n\r\n",
]


class Unsound(Exception):
    """The server did what it must not."""


def expect(condition: bool, message: str) -> None:
    if not condition:
        raise Unsound(message)


def wire(path: str, body: Json, connection: str = "keep-alive") -> bytes:
    data = json.dumps(body).encode()
    headers = f"Connection: {connection}\r\nContent-Length: {len(data)}\r\n"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n".encode() + data


def texts(value: object) -> Iterator[str]:
    """All that the model wrote, in a reply or an event of any dialect."""
    if isinstance(value, list):
        for item in value:
            yield from texts(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            written = key in ("text", "content", "reasoning_content", "thinking", "delta")
            yield from [item] if written and isinstance(item, str) else texts(item)


class Clients:
    """Thread-safe. It first asks the idle server what each of a few prompts gets alone."""

    def __init__(self, port: int, seed: int, tolerance: float) -> None:
        self.port, self.tolerance = port, tolerance
        self.worst_error = 0.0
        self._local = threading.local()
        self._lock = threading.Lock()
        self._stalled: list[tuple[float, socket.socket]] = []

        self.context = json.loads(request(port, "/v1/models", None, PATIENCE)[1])["data"][0][
            "max_model_len"
        ]
        self.letters = {
            letter: json.loads(request(port, "/tokenize", {"content": letter}, PATIENCE)[1])[
                "tokens"
            ][-1]
            for letter in string.ascii_lowercase
        }
        dice, ids = random.Random(seed), list(self.letters.values())
        stems = [dice.choices(ids, k=length) for length in (0, 0, 50, 64, 130)]
        self.prompts = [stem + dice.choices(ids, k=dice.randint(5, 30)) for stem in stems * 4]
        self.alone = np.array([self._logprobs_alone(prompt) for prompt in self.prompts])
        distances = np.median(np.abs(self.alone[:, None] - self.alone[None]), axis=2)
        self.usual_distance = float(np.median(distances))
        expect(self.usual_distance > 0, "the model's logprobs do not depend on the prompt")

    def send_one(self, dice: random.Random) -> str:
        """Returns the kind of request that it was."""
        kinds: dict[Callable[[random.Random], None], float] = {
            self.scored: 30,
            self.signed: 35,
            self.constrained: 2,
            self.queries: 8,
            self.bad_body: 9,
            self.bad_http: 4,
            self.disconnect: 10,
            self.stalled_sender: 1,
            self.stalled_reader: 1,
        }
        (kind,) = dice.choices(list(kinds), list(kinds.values()))
        kind(dice)
        self.hang_up(before=time.monotonic() - 1.5 * STALL_SECONDS)
        return kind.__name__

    def scored(self, dice: random.Random) -> None:
        """Logprobs show whose keys and values the model saw."""
        index, count = dice.randrange(len(self.prompts)), dice.randint(8, SCORED_TOKENS)
        stranger = dice.random() < 0.1
        salt = str(dice.random()) if stranger else dice.choice(["", "", "north"])
        body = self._scoring(self.prompts[index], count) | {"cache_salt": salt}
        (reply,) = self._post(COMPLETIONS, body | {"n": dice.choice([1, 1, 1, 2])})
        expect(not stranger or reply["timings"]["cache_n"] == 0, "a new salt hit the cache")
        for choice in reply["choices"]:
            logprobs = choice["logprobs"]["token_logprobs"]
            expect(len(logprobs) == count, f"{len(logprobs)} tokens came, of {count}")
            error = np.median(np.abs(logprobs - self.alone[index, :count])) / self.usual_distance
            self.worst_error = max(self.worst_error, float(error))
            expect(error <= self.tolerance, f"logprobs are {error:.2f} of the way to another's")

    def signed(self, dice: random.Random) -> None:
        """Its bias allows only two letters, so any other is somebody else's."""
        letters = dice.sample(sorted(self.letters), 2)
        outgrows = dice.random() < 0.05  # Its first pages, so that others are pre-empted.
        path, body = self._generation(dice, 400 if outgrows else dice.randint(1, 12))
        body["logit_bias"] = {self.letters[letter]: 100 for letter in letters}
        written = set("".join(texts(self._post(path, body)))) - {" "}
        expect(bool(written) and written <= set(letters), f"{letters} got {written} from {path}")

    def constrained(self, dice: random.Random) -> None:
        word = "".join(dice.choices(string.ascii_lowercase, k=6))
        form = {"type": "json_schema", "json_schema": {"schema": {"const": word}}}
        (reply,) = self._post(
            COMPLETIONS, {"prompt": word, "max_tokens": 64, "response_format": form}
        )
        text = reply["choices"][0]["text"]
        expect(text.strip() == json.dumps(word), f"{word} got {text!r}")

    def queries(self, dice: random.Random) -> None:
        path = dice.choice(["/health", "/metrics", "/status", "/v1/models", "/"])
        status, _ = self._exchange("GET", path, None)
        expect(status == 200, f"{path} gave {status}")

    def bad_body(self, dice: random.Random) -> None:
        too_long = json.dumps({"prompt": [self.letters["a"]] * (self.context + 1)}).encode()
        body = dice.choice([*BAD_BODIES, too_long])
        status, _ = self._exchange(
            "POST", dice.choice([COMPLETIONS, CHAT, RESPONSES, MESSAGES]), body
        )
        expect(status == 400, f"{body[:60]!r} gave {status}")

    def bad_http(self, dice: random.Random) -> None:
        sent = dice.choice(BAD_REQUESTS)
        with self._connect(sent) as connection:
            answer = connection.recv(100)
        expect(answer.startswith(b"HTTP/1.1 4"), f"{sent[:60]!r} gave {answer!r}")

    def disconnect(self, dice: random.Random) -> None:
        """Within the request, straight after it or within the reply; some with a reset."""
        path, body = self._generation(dice, 200)
        moment = dice.choice(["request", "queue", "reply"])
        # A short reply may end before the reads do, which must not then wait for another.
        streamed = wire(path, body | {"stream": True}, "close")
        sent = streamed if moment == "reply" else wire(path, body)
        with self._connect(
            sent[: dice.randrange(len(sent))] if moment == "request" else sent
        ) as sock:
            for _ in range(dice.randint(2, 5) if moment == "reply" else 0):
                sock.recv(4096)
            sock.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", dice.randint(0, 1), 0)
            )

    def stalled_sender(self, dice: random.Random) -> None:
        sent = wire(*self._generation(dice, 8))
        self._stall(sent[: dice.randrange(len(sent))])

    def stalled_reader(self, dice: random.Random) -> None:
        """Some replies are too large for the sockets' buffers: these events repeat the metadata."""
        padding = "x" * (3 << 20 if dice.random() < 0.2 else 100)
        self._stall(
            wire(
                RESPONSES,
                {
                    "input": "hi",
                    "max_output_tokens": 40,
                    "stream": True,
                    "metadata": {"a": padding},
                },
            )
        )

    def hang_up(self, before: float) -> None:
        with self._lock:
            while self._stalled and self._stalled[0][0] <= before:
                self._stalled.pop(0)[1].close()

    def fill_the_pool(self) -> None:
        """A lost page would keep this waiting for ever."""
        body = {"prompt": [self.letters["a"]] * (self.context - 1), "max_tokens": 1}
        status, _ = request(self.port, COMPLETIONS, body, PATIENCE)
        expect(status == 200, f"a prompt as long as the context gave {status}")

    def _scoring(self, prompt: list[int], count: int) -> Json:
        bias = {self.letters["e"]: 100}
        return {
            "prompt": prompt,
            "max_tokens": count,
            "logit_bias": bias,
            "logprobs": 0,
            "temperature": 0,
        }

    def _logprobs_alone(self, prompt: list[int]) -> list[float]:
        body = self._scoring(prompt, SCORED_TOKENS) | {"cache_prompt": False}
        reply = json.loads(request(self.port, COMPLETIONS, body, PATIENCE)[1])
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    def _generation(self, dice: random.Random, max_tokens: int) -> tuple[str, Json]:
        text = "".join(dice.choices(string.ascii_lowercase + "   é東", k=dice.randint(1, 20)))
        path = dice.choice([COMPLETIONS, CHAT, RESPONSES, MESSAGES])
        asked: Json = {"messages": [{"role": "user", "content": text}]}
        if path in (COMPLETIONS, RESPONSES):
            asked = {"prompt" if path == COMPLETIONS else "input": text}
        return path, asked | {"max_tokens": max_tokens, "stream": dice.random() < 0.5}

    def _post(self, path: str, body: Json) -> list[Json]:
        """The reply, or its events."""
        while (answer := self._exchange("POST", path, json.dumps(body).encode()))[0] == 429:
            time.sleep(1)
        status, data = answer
        expect(status == 200, f"{path} gave {status}: {data[:300]!r}")
        if not body.get("stream"):
            return [json.loads(data)]
        ends = (b"data: [DONE]", b"message_stop", b"response.completed", b"response.incomplete")
        last = data.rstrip().rpartition(b"\n\n")[2]
        expect(any(end in last for end in ends), f"a stream ended with {last[:300]!r}")
        return [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {")]

    def _exchange(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        """On this thread's connection, which stays open between its requests."""
        if not hasattr(self._local, "connection"):
            self._local.connection = http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE)
        self._local.connection.request(method, path, body)
        response = self._local.connection.getresponse()
        return response.status, response.read()

    def _connect(self, sent: bytes) -> socket.socket:
        connection = socket.create_connection((HOST, self.port), PATIENCE)
        with contextlib.suppress(ConnectionError):  # The server may answer without reading it all.
            connection.sendall(sent)
        return connection

    def _stall(self, sent: bytes) -> None:
        connection = self._connect(sent)
        with self._lock:
            self._stalled.append((time.monotonic(), connection))
