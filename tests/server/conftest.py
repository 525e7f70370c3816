"""A server that says what a test wants it to."""

import json
import re
import subprocess
import time

import pytest

from bench.serving import free_port, wait_until_healthy
from tests.acceptance.modelfile import MARKUP, ModelFile
from tests.conftest import RunningServer


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# Each of these is one token of the model.
REPLIES = {
    "calls": "<think>\nTwo rooms.\n</think>\n\nOn it.\n"
    + call("set_lamp", room="hall", on=True)
    + "\n"
    + call("set_lamp", room="attic", on=False),
    "answer": "<think>\nIt worked.\n</think>\n\nThe hall is lit. Goodbye.",
    "patch": call("apply_patch", input="*** Begin\n*** End"),
    "markup": "<think>\n<b>Bold</b>?\n</think>\n\n<img src=x onerror=alert(1)> &amp; **so**",
    "grouped": call("house__set_lamp", room="hall", on=True),
}
ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
PUPPET_TOKENS = (*MARKUP, *FIM, *REPLIES.values())


def asking(path, text, **fields):
    """The body that puts `text` to any of ROUTES."""
    key = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(path)
    asked = {key: text} if key else {"messages": [{"role": "user", "content": text}]}
    return asked | {"max_tokens": 4, "ignore_eos": True} | fields


def eventually(probe):
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + 300
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


class Puppet:
    def __init__(self, server, model, process=None):
        import httpx  # Here, so that test_cli.py runs with pytest and numpy alone.

        self.url, self.port, self.log, self.model = server.url, server.port, server.log, model
        self.process = process
        self.http = httpx.Client(base_url=server.url, timeout=300, trust_env=False)

    def says(self, name):
        """Fields under which the reply is REPLIES[name]: the penalty then lets it end."""
        bias = {self.model.vocab.index(REPLIES[name]): 100, self.model.eos: 50}
        return {"logit_bias": bias, "repeat_penalty": 100, "repeat_last_n": 1, "temperature": 0}

    def post(self, path, status=200, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()

    def metrics(self):
        text = self.http.get("/metrics").raise_for_status().text
        return {name: float(value) for name, value in re.findall(r"^(\w\S*) (\S+)$", text, re.M)}

    def logged(self, words):
        """The fields of the one line of the log that holds `words`, once it is there."""
        (line,) = eventually(lambda: [s for s in self.log.read_text().splitlines() if words in s])
        return dict(re.findall(r"(\w+)=(\S+)", line))


@pytest.fixture(scope="session")
def puppet_model(synth_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("puppet") / "puppet.gguf"
    return ModelFile(synth_model("tiny-llama")).with_markup(path, PUPPET_TOKENS)


@pytest.fixture
def start_puppet(start_server, puppet_model):
    puppets = []

    def start(*flags):
        server = start_server(puppet_model.path, "--device", "cpu", "-t", 1, "-c", 4096, *flags)
        puppets.append(Puppet(server, puppet_model))
        return puppets[-1]

    yield start
    for puppet in puppets:
        puppet.http.close()


@pytest.fixture
def puppet(start_puppet):
    return start_puppet()


@pytest.fixture
def with_template(start_puppet, tmp_path):
    """with_template(source) is a Puppet with that chat template."""

    def start(source):
        path = tmp_path / "template.jinja"
        path.write_text(source)
        return start_puppet("--chat-template-file", path)

    return start


@pytest.fixture
def launch(tessera, puppet_model, request, tmp_path):
    """launch(*flags) is a Puppet with one slot, whose `process` a test may signal."""

    def start(*flags):
        port = free_port()
        server = RunningServer(port, tmp_path / f"server-{port}.log")
        words = ["serve", "-m", puppet_model.path, "--port", port, "--device", "cpu", "-t", 1]
        with server.log.open("wb") as log:
            process = subprocess.Popen(
                [tessera, *map(str, [*words, "-c", 4096, "-np", 1, *flags])], stderr=log
            )
        request.addfinalizer(lambda: print(server.log.read_text(errors="replace")))
        request.addfinalizer(lambda: (process.kill(), process.wait()))
        wait_until_healthy(process, port, 300)
        puppet = Puppet(server, puppet_model, process)
        request.addfinalizer(puppet.http.close)
        return puppet

    return start


@pytest.fixture
def models_dir(synth_model, tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    (folder / "llama.gguf").symlink_to(synth_model("tiny-llama"))
    (folder / "qwen.gguf").symlink_to(synth_model("tiny-qwen3"))
    return folder
