"""Command lines that were written for llama-server or vLLM."""

import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from bench.serving import HOST, free_port, request, serving, stop
from tests.conftest import PATIENCE, RunningServer
from tests.server.conftest import eventually

CPU = ("--device", "cpu", "-t", "1")


@pytest.fixture
def model(synth_model):
    return synth_model("tiny-llama")


@pytest.fixture
def faults(tessera):
    def run(*words, **variables):
        command = [tessera, *map(str, words)]
        result = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | variables, timeout=PATIENCE
        )
        assert result.returncode > 0
        return result.stderr.splitlines()

    return run


def first_model(server):
    return json.loads(server.get("/v1/models"))["data"][0]


def test_every_fault_is_reported_at_once(faults, model):
    line = "--ctx-szie 512 --lora a.gguf -np many --mirostat 2 -dp 2 --top-p 7 --port"
    lines = faults("-m", model, *line.split(), LLAMA_ARG_THREADS="lots")
    expected = [
        "--ctx-szie: did you mean --ctx-size?",
        "--lora: there are no adapters",
        "--mirostat: tessera lacks",
        "-dp: start a server for each GPU",
        "--port needs a value",
        "LLAMA_ARG_THREADS: --threads",
        "--parallel",
        "--top-p",
    ]
    assert len(lines) == len(expected)
    assert all(words in line for words, line in zip(expected, lines, strict=True))


def test_every_row_of_the_table_is_understood(faults):
    table = (Path(__file__).parents[2] / "cli/flags/foreign_flags.cpp").read_text()
    rows = re.findall(r'{((?:"[^"]+"\s*)+),\s*(\w+),\s*k(Works|Ignored|Refused)', table)
    words = []
    for names, count, _ in rows:
        values = ["1"] * (1 if count == "kManyValues" else int(count))
        words += [w for name in re.findall(r"-[\w.+-]+", names) for w in (name, *values)]
    words.remove("--usage")
    assert len(rows) > 80
    assert not [line for line in faults("serve", *words) if re.search("no option|expected", line)]


def test_flags_that_cannot_matter_are_named_in_one_line(start_server, model):
    flags = "-tb 4 --no_mmap --context-shift -fa off --mirostat 0.0 -ngld -1 -ngl 99 -c320"
    flags += " -devd CUDA1 -ctkd q4_0 -cd 4096 -cmoed --spec-ngram-map-k4v-min-hits 2"
    server = start_server(model, *CPU, *flags.split())
    (line,) = [line for line in server.log.read_text().splitlines() if "ignoring" in line]
    for words in (
        "-tb (",
        "--no-mmap (",
        "never cut",
        "-fa off (",
        "--mirostat 0.0 (",
        "-ngld, -devd, -ctkd, -cd, -cmoed, --spec-ngram-map-k4v-min-hits",
    ):
        assert words in line
    assert first_model(server)["max_model_len"] == 320


def test_a_vllm_line_carries_over(start_server, model):
    flags = "--served-model-name pet cat --max-model-len 100 --max_num_seqs 3 -tp 1 --dtype auto"
    flags += " --enable-auto-tool-choice --tool-call-parser hermes --trust-remote-code"
    server = start_server(None, model, *CPU, *flags.split())
    entry = first_model(server)
    assert (entry["id"], entry["aliases"], entry["max_model_len"]) == ("pet", ["pet", "cat"], 100)
    assert "\ntessera_slots 3\n" in server.get("/metrics")
    body = {"prompt": [5] * 90, "max_tokens": 50, "ignore_eos": True}
    assert server.post("/v1/completions", body)["usage"]["total_tokens"] == 100
    assert request(server.port, "/v1/completions", {"prompt": [5] * 100}, PATIENCE)[0] == 400


def test_a_bare_name_is_a_repository(faults, tmp_path):
    (line,) = faults("serve", "owner/name", "--offline", *CPU, HF_HOME=str(tmp_path))
    assert "owner/name: not in the cache" in line


def test_llama_servers_variables_need_no_subcommand(tessera, model, monkeypatch, tmp_path):
    server = RunningServer(free_port(), tmp_path / "log")
    variables = {"MODEL": model, "DEVICE": "none", "PORT": server.port, "ALIAS": "lost"}
    variables |= {"N_PARALLEL": 3, "UBATCH": 64, "CTX_SIZE": "320\r", "WEBUI": "off", "JINJA": 1}
    for name, value in variables.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", str(value))
    monkeypatch.setenv("TESSERA_ALIAS", "won")
    with serving(shlex.quote(str(tessera)), None, server.port, server.log, PATIENCE):
        assert (first_model(server)["id"], first_model(server)["max_model_len"]) == ("won", 320)
        assert "\ntessera_slots 3\n" in server.get("/metrics")
        assert request(server.port, "/", None, PATIENCE)[0] == 404


def test_a_verbose_log_goes_to_a_file_too(start_server, model, tmp_path):
    path = tmp_path / "logs" / "tessera.log"
    start_server(model, *CPU, "-v", "--log-file", path)
    assert eventually(lambda: "route=/health status=200" in path.read_text())


def test_a_template_may_be_text(start_server, faults, model):
    server = start_server(model, *CPU, "--chat-template", "{{ messages[0].content }}")
    reply = server.post(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 0}
    )
    assert reply["usage"]["prompt_tokens"] <= 2
    (line,) = faults("-m", model, *CPU, "--port", 0, "--chat-template", "zephyr")
    assert "no template is called" in line


def test_https_under_a_prefix(tessera, faults, model, tmp_path):
    openssl = shutil.which("openssl") or pytest.skip("needs openssl")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    recipe = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    recipe += f" -addext subjectAltName=IP:{HOST}"
    subprocess.run([openssl, *recipe.split(), "-keyout", key, "-out", certificate], check=True)
    port = free_port()
    words = [
        "-m",
        model,
        *CPU,
        "--port",
        port,
        "--api-prefix",
        "llm/",
        "--ssl-cert-file",
        certificate,
    ]
    assert "needs both" in faults(*words)[0]
    assert (
        "cannot use it as the certificate's key" in faults(*words, "--ssl-key-file", certificate)[0]
    )

    secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)

    def fetch(path, body=None, scheme="https"):
        data = body and json.dumps(body).encode()
        try:
            with opener.open(f"{scheme}://{HOST}:{port}{path}", data, PATIENCE) as reply:
                return reply.url, reply.read()
        except OSError:
            return None

    command = [tessera, *map(str, words), "--ssl-key-file", key]
    process = subprocess.Popen(command, stderr=sys.stderr, start_new_session=True)
    try:
        eventually(lambda: fetch("/llm/health"))
        assert fetch("/health") is None and fetch("/llm/health", scheme="http") is None
        assert fetch("/llm")[0].endswith("/llm/")
        body = {"prompt": "a", "stream": True, "padding": "x" * 1_000_000}
        assert fetch("/llm/v1/completions", body)[1].endswith(b"data: [DONE]\n\n")
    finally:
        stop(process)


def test_flags_for_images_and_embeddings_that_cannot_work(faults, model):
    pooling, task = faults("-m", model, "--pooling", "none", "--task", "reward")[::-1]
    assert "use mean, cls or last" in pooling and "generates, embeds or ranks" in task
    (line,) = faults("-m", model, "--image-min-tokens", 9, LLAMA_ARG_IMAGE_MAX_TOKENS="8")
    assert "above --image-max-tokens" in line
    assert (
        "absent.gguf" in faults("-m", model, *CPU, "--port", 0, LLAMA_ARG_MMPROJ="absent.gguf")[-1]
    )
