"""Starts the server under test, talks to it, and validates every reply strictly."""

import contextlib
import copy
import json
import random
import shlex
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from string import ascii_lowercase

import httpx
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

HOST = "127.0.0.1"
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PROMPT = "The harbour was quiet that morning, and"
HELLO = [{"role": "user", "content": "Say something."}]

_EXTENSIONS = ("ignore_eos", "chat_template_kwargs")
_SHORT_WORDS = "the of and to in is it on that for with was you this"
_WORDS = [*_SHORT_WORDS.split(), *ascii_lowercase]


# --- Replies -------------------------------------------------------------------------------


def loads(raw):
    """Parses JSON as a strict client does: valid UTF-8, no NaN, no Infinity."""

    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(raw.decode() if isinstance(raw, bytes) else raw, parse_constant=refuse)


def conform(kind, body, chunk=False):
    """Validates `body` against a type of the openai package, without coercion."""
    assert "error" not in body, body
    checked = body
    if kind is Completion:
        # OpenAI's service sends two nulls that its own types do not admit: the finish_reason
        # of an unfinished chunk, and the scores of the first echoed token.
        checked = copy.deepcopy(body)
        for choice in checked["choices"]:
            if chunk and choice["finish_reason"] is None:
                choice["finish_reason"] = "stop"
            for key in ("token_logprobs", "top_logprobs"):
                scores = (choice.get("logprobs") or {}).get(key)
                if scores and scores[0] is None:
                    del scores[0]
    kind.model_validate_json(json.dumps(checked), strict=True)
    return body


def events(raw):
    """Returns the JSON events of a whole server-sent stream, which must end in [DONE]."""
    text = raw.decode().replace("\r\n", "\n")
    assert text.endswith("\n\n"), f"the stream ends inside an event: {text[-200:]!r}"
    lines = [line for line in text.split("\n") if line and not line.startswith(":")]
    assert all(line.startswith("data:") for line in lines), "only data lines and comments"
    payloads = [line[5:].strip() for line in lines]
    assert payloads[-1] == "[DONE]", f"the stream ends with {payloads[-1][:200]}"
    return [loads(payload) for payload in payloads[:-1]]


def said(choice):
    """All the text of one choice, or of one chunk of it, reasoning included."""
    if "text" in choice:
        return choice["text"]
    message = choice["message"] if "message" in choice else choice["delta"]
    return (message.get("reasoning_content") or "") + (message.get("content") or "")


def parts(reply, index=0):
    """The entries for choice `index` in a reply or in a list of chunks."""
    bodies = reply if isinstance(reply, list) else [reply]
    return [choice for body in bodies for choice in body["choices"] if choice["index"] == index]


def text(reply, index=0):
    return "".join(map(said, parts(reply, index)))


def finish(reply, index=0):
    """The finish reason, which must come exactly once and last."""
    *earlier, last = (choice["finish_reason"] for choice in parts(reply, index))
    assert not any(earlier), "a chunk follows the finish_reason"
    return last


def counts(reply):
    usage = reply["usage"]
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    return usage["prompt_tokens"], usage["completion_tokens"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def refusal(response, status=400):
    """Checks the status and that the body explains it; returns the error object."""
    assert response.status_code == status, response.text[:300]
    error = loads(response.content)["error"]
    assert isinstance(error["message"], str) and error["message"]
    return error


def together(jobs):
    """Runs the callables at the same moment and returns their results in order."""
    gate = threading.Barrier(len(jobs))

    def run(job):
        gate.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def settled(request):
    """Sends a request twice, so that it and its repeats all start from a cached prompt."""
    request()
    return request()


# --- The process ---------------------------------------------------------------------------


def _listening_addresses(port):
    """Local addresses, in the kernel's notation, that listen on `port` (Linux only)."""
    for table in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")):
        for row in table.read_text().splitlines()[1:] if table.exists() else ():
            _, local, _, state, *_ = row.split()
            address, _, number = local.partition(":")
            if state == "0A" and int(number, 16) == port:
                yield address


class Process:
    """One run of the server command."""

    def __init__(self, command, model_path, ctx, slots, log, extra=()):
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            self.port = probe.getsockname()[1]
        values = {"model": model_path, "port": self.port, "ctx": ctx, "slots": slots}
        argv = [word.format(**values) for word in shlex.split(command)] + list(extra)
        self.log = log
        with open(log, "ab") as out:
            self.child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=out, stderr=out)

    def wait_until_healthy(self, http, patience):
        """Returns the /health statuses seen on the way."""
        statuses = []
        deadline = time.monotonic() + patience
        while self.child.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                statuses.append(http.get("/health").status_code)
            if statuses[-1:] == [200]:
                for address in _listening_addresses(self.port):
                    if not address.endswith("7F") and address != "0" * 24 + "01000000":
                        self.kill()
                        pytest.exit("the server listens beyond loopback", returncode=1)
                return statuses
            time.sleep(0.01)
        self.kill()
        pytest.fail(f"the server did not become healthy:\n{self.log_tail()}", pytrace=False)

    def log_tail(self):
        return self.log.read_text(errors="replace")[-1000:]

    def kill(self):
        self.child.kill()
        self.child.wait()


# --- The client ----------------------------------------------------------------------------


class Server:
    """A running server and the ways to call it."""

    def __init__(self, options, command, model, ctx, slots, log, api_key=None):
        self.model, self.ctx, self.slots = model, ctx, slots
        self.window = min(ctx, model.trained_ctx)  # the most that one request can hold
        self.patience, self.tie_margin = options.patience, options.tie_margin
        extra = ("--api-key", api_key) if api_key else ()
        self.process = Process(command, model.path, ctx, slots, log, extra)
        self.url = f"http://{HOST}:{self.process.port}"
        self.http = httpx.Client(
            base_url=self.url,
            timeout=self.patience,
            trust_env=False,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self.sdk = openai.OpenAI(
            base_url=self.url + "/v1",
            api_key=api_key or "unused",
            http_client=self.http,
            timeout=self.patience,
            max_retries=0,
        )
        self.startup_statuses = self.process.wait_until_healthy(self.http, self.patience)

    def close(self):
        self.process.kill()
        self.http.close()

    @cached_property
    def name(self):
        return self.sdk.models.list().data[0].id

    # Through the official client. A stream comes back as the list of its chunks.

    def complete(self, prompt=PROMPT, **fields):
        return self._create(self.sdk.completions, Completion, Completion, prompt=prompt, **fields)

    def chat(self, messages=HELLO, **fields):
        resource = self.sdk.chat.completions
        return self._create(
            resource, ChatCompletion, ChatCompletionChunk, messages=messages, **fields
        )

    def _create(self, resource, whole, chunk, **fields):
        extra = {key: fields.pop(key) for key in _EXTENSIONS if key in fields}
        create = resource.with_streaming_response.create
        with create(model=self.name, extra_body=extra, **fields) as response:
            raw, media = response.read(), response.headers["content-type"]
        if fields.get("stream"):
            assert media.startswith("text/event-stream")
            return [conform(chunk, event, chunk=True) for event in events(raw)]
        assert media.startswith("application/json")
        return conform(whole, loads(raw))

    # Plain HTTP, for what the official client would not send.

    def body(self, path, **fields):
        """A small valid request for `path`, with `fields` laid over it."""
        start = {"messages": HELLO} if path == CHAT else {"prompt": PROMPT}
        return {"model": self.name, **start, **self.plain(2), **fields}

    def post(self, path, body, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **headers}
        return self.http.post(path, content=content, headers=headers)

    def connect(self):
        return socket.create_connection((HOST, self.process.port), timeout=self.patience)

    def send(self, path, body):
        """Writes a request to a new socket and returns the socket, unread."""
        content = json.dumps(body).encode()
        connection = self.connect()
        connection.sendall(request_head(path, f"Content-Length: {len(content)}") + content)
        return connection

    def tokenize(self, content, **fields):
        response = self.post("/tokenize", {"content": content, **fields})
        return loads(response.raise_for_status().content)["tokens"]

    def detokenize(self, tokens):
        response = self.post("/detokenize", {"tokens": tokens})
        return loads(response.raise_for_status().content)["content"]

    # Steering a model about which nothing is known.

    @cached_property
    def words(self):
        """Token ids by text, for words and letters that are one token with their leading space."""
        pieces = self.tokenize("x " + " ".join(_WORDS), with_pieces=True)
        wanted = [" " + word for word in _WORDS]
        words = {entry["piece"]: entry["id"] for entry in pieces if entry["piece"] in wanted}
        assert len(words) >= 8, "the vocabulary has too few tokens of the form space + letters"
        return words

    def plain(self, max_tokens, **fields):
        """Fields for a greedy run in which every token is one of `words`, the model's pick."""
        bias = {str(token): 100 for token in self.words.values()}
        return {"max_tokens": max_tokens, "temperature": 0, "logit_bias": bias, **fields}

    def only(self, tokens, max_tokens, **fields):
        """Fields for a greedy run in which every token is one of `tokens`."""
        bias = {str(token): 100 for token in tokens}
        return self.plain(max_tokens, logit_bias=bias, **fields)

    def filler(self, length, seed):
        """A prompt of exactly `length` token ids; different seeds give unrelated prompts."""
        return random.Random(seed).choices(list(self.words.values()), k=length)

    def tokens_of(self, plain_text):
        return [self.words[" " + word] for word in plain_text.split()]

    @cached_property
    def split_character(self):
        """A two-byte character that takes two tokens, and those tokens."""
        for character in map(chr, range(0x7C0, 0x700, -1)):
            last = self.tokenize(character, with_pieces=True)[-2:]
            if [entry["piece"] for entry in last] == [[byte] for byte in character.encode()]:
                return character, [entry["id"] for entry in last]
        pytest.skip("the vocabulary has no byte tokens")

    def spelling(self, path):
        """Fields under which the whole output is `split_character`, found by trying seeds."""
        character, (first, second) = self.split_character
        for seed in range(100):
            bias = {str(first): 76 + seed % 25, str(second): 88}  # offsets the model's own leaning
            fields = self.plain(2, logit_bias=bias, temperature=2, seed=seed)
            fields |= {"presence_penalty": 2, "frequency_penalty": 2}
            response = self.post(path, self.body(path, **fields))
            if response.status_code == 200 and text(loads(response.content)) == character:
                return fields
        pytest.fail("no seed made the server join two byte tokens into one character")

    def assert_greedy(self, prompt, output):
        """Asserts that the `plain` text `output` is what the token `prompt` yields when alone.

        Batching may reorder floating-point sums, so a few differences are forgiven, and only
        where the server, asked alone, scores the two tokens within the tie margin.
        """
        context, rest = list(prompt), self.tokens_of(output)
        for _ in range(2 + len(rest) // 16):
            alone = self.tokens_of(text(self.complete(context, **self.plain(len(rest)))))
            assert len(alone) == len(rest)
            if alone == rest:
                return
            at = next(
                i for i, pair in enumerate(zip(alone, rest, strict=True)) if pair[0] != pair[1]
            )
            context += rest[:at]
            bias = {str(rest[at]): 100, str(alone[at]): 100 - self.tie_margin}
            rerun = self.complete(context, **self.plain(1, logit_bias=bias))
            tie = self.tie_margin > 0 and self.tokens_of(text(rerun)) == [rest[at]]
            assert tie, f"output token {len(context) - len(prompt)} differs from the solo run"
            context, rest = context + [rest[at]], rest[at + 1 :]
            if not rest:
                return
        pytest.fail("too many differences from the solo run to be rounding")


def request_head(path, *headers):
    lines = [f"POST {path} HTTP/1.1", f"Host: {HOST}", "Content-Type: application/json", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


class Background:
    """A streamed completion read by a thread; its progress is the clock for other requests."""

    def __init__(self, server, max_tokens, prompt=PROMPT):
        self.arrivals, self.raw = [], bytearray()
        self.ended, self._leave = threading.Event(), threading.Event()
        self._server = server
        body = server.body(COMPLETIONS, prompt=prompt, max_tokens=max_tokens, stream=True)
        self._thread = threading.Thread(target=self._read, args=(body,), daemon=True)

    def _read(self, body):
        try:
            with self._server.http.stream("POST", COMPLETIONS, json=body) as response:
                for block in response.iter_bytes():
                    self.raw += block
                    self.arrivals += [time.monotonic()] * block.count(b"data:")
                    if self._leave.is_set():
                        break
        except httpx.TransportError:
            pass  # chunks() reports the stream as cut short
        finally:
            self.ended.set()

    def __enter__(self):
        self._thread.start()
        self.advance(1)
        return self

    def __exit__(self, *_):
        self._leave.set()
        self._thread.join()

    def advance(self, count):
        """Waits for `count` more chunks, or for the end of the stream."""
        goal = len(self.arrivals) + count
        deadline = time.monotonic() + self._server.patience
        while len(self.arrivals) < goal and not self.ended.wait(0.001):
            assert time.monotonic() < deadline, "the stream has stalled"

    def outlasts(self, request):
        """Makes a request and tells whether this stream was still running when it returned."""
        start = time.monotonic()
        request()
        if self.ended.is_set():  # a narrow miss may be noise, so the caller may try again
            assert self.arrivals[-1] - start < 2, "the request had to wait for another to end"
        return not self.ended.is_set()

    def chunks(self):
        """Waits for the end of the stream and returns it, validated."""
        self._thread.join()
        return [conform(Completion, event, chunk=True) for event in events(bytes(self.raw))]
