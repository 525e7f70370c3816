"""Prompts come back from RAM and from the disk with the same bits, for every kind of cache."""

import random
import shlex
import signal
import subprocess
import time

import pytest

from bench.agents import Workload
from bench.scenarios import agent_loops
from bench.serving import free_port, serving
from bench.soak import metrics
from tests.conftest import PATIENCE, RunningServer

PROMPTS = [random.Random(n).choices(range(3, 256), k=290) for n in range(4)]
KEPT = 256
TIGHT = ("-c", 384, "-np", 1, "-t", 1)
LOADED = "tessera_prompt_tokens_loaded_total"

PRESETS = ["tiny-llama", "tiny-gemma4", "tiny-qwen35-mtp", "tiny-qwen4exp", "tiny-deepseek4"]
PRESETS += ["tiny-glm4moe-lite", "tiny-nemotron"]


@pytest.fixture(autouse=True)
def best_device(targets, monkeypatch):
    monkeypatch.setenv("TESSERA_DEVICE", targets[0].device)


def ask(server, prompt, **fields):
    """The reply's logprobs, the drafts that were accepted, and the tokens that were cached."""
    body = {"prompt": prompt, "max_tokens": 6, "temperature": 2, "top_k": 0, "top_p": 1, "seed": 1}
    reply = server.post("/v1/completions", body | {"ignore_eos": True, "logprobs": 3} | fields)
    timings = reply["timings"]
    return reply["choices"][0]["logprobs"], timings.get("draft_n_accepted"), timings["cache_n"]


def again(first):
    return (*first[:2], KEPT)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("split", [None, "layer", "tensor"])
def test_a_prompt_comes_back_from_ram(preset, split, targets, synth_model, start_server):
    device = targets[0].device
    flags = ["--device", device, "-ctk", "q8_0"]
    if split:
        flags = ["--device", f"{device},{device}", "-sm", split, "-ts", "1,1"]
    drafts = ("--draft-min", 2, "--draft-max", 2)
    server = start_server(synth_model(preset), *flags, *TIGHT, *drafts)
    first = [ask(server, prompt) for prompt in PROMPTS[:3]]
    assert [ask(server, prompt) for prompt in PROMPTS[:3]] == list(map(again, first))
    assert metrics(server.port)[LOADED] == 3 * KEPT


def test_cache_ram_0_keeps_nothing(synth_model, start_server):
    server = start_server(synth_model("tiny-llama"), *TIGHT, "--cache-ram", 0)
    assert [ask(server, PROMPTS[i])[2] for i in (0, 1, 2, 0)] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("preset", "ranks"), [("tiny-qwen35-mtp", 1), ("tiny-qwen35-mtp", 2), ("tiny-deepseek4", 1)]
)
def test_a_prompt_outlives_its_server(
    preset, ranks, targets, tessera, synth_model, start_server, tmp_path
):
    model, folder = synth_model(preset), tmp_path / "my cache"
    flags = [*TIGHT, "--draft-min", 2, "--draft-max", 2, "--cache-dir", folder]
    flags += ["--device", ",".join([targets[0].device] * ranks), "-tp", ranks]
    command = shlex.join(map(str, [tessera, "serve", "-m", model, "--port", "{port}", *flags]))
    killed = RunningServer(free_port(), tmp_path / "killed.log")
    with serving(command, model, killed.port, killed.log, PATIENCE) as process:
        first = ask(killed, PROMPTS[0])
        deadline = time.monotonic() + PATIENCE
        while not list(folder.glob("*.state")):  # It is written last.
            assert time.monotonic() < deadline
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)

    # Two servers share the folder.
    for server in [start_server(model, *flags) for _ in range(2)]:
        assert ask(server, PROMPTS[0]) == again(first)
        assert ask(server, PROMPTS[0], cache_salt=str(server.port))[2] == 0


def test_the_disk_serves_no_other_model_or_settings(synth_model, start_server, tmp_path):
    model, flags = synth_model("tiny-qwen3"), (*TIGHT, "--cache-dir", tmp_path / "cache")
    writer = start_server(model, *flags)
    ask(writer, PROMPTS[0])
    deadline = time.monotonic() + PATIENCE
    while len(list((tmp_path / "cache").glob("*.page"))) < KEPT // 64:
        assert time.monotonic() < deadline
        time.sleep(0.02)

    def cached(weights, *more):
        (tmp_path / "other.gguf").unlink(missing_ok=True)
        (tmp_path / "other.gguf").write_bytes(weights)
        return ask(start_server(tmp_path / "other.gguf", *flags, *more), PROMPTS[0])[2]

    weights = model.read_bytes()
    changed = bytearray(weights)
    changed[-5000] ^= 1
    assert cached(weights) == KEPT
    assert cached(changed) == 0
    assert cached(weights, "-ctv", "q8_0") == 0
    assert cached(weights, "--rope-scaling", "linear", "--rope-scale", 2) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cache-dir", "file"], "file: cannot keep the prompt cache there"),
        (["--cache-dir", "cache", "--cache-ram", "0"], "remove --cache-ram 0"),
        (["--cache-dir", ""], "it needs a path"),
        (["--cache-ram", "-2"], "--cache-ram"),
    ],
)
def test_unfit_flags_are_refused(flags, message, tessera, synth_model, tmp_path):
    (tmp_path / "file").touch()
    command = [tessera, "serve", "-m", synth_model("tiny-llama"), "--port", "0", *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode != 0 and message in result.stderr


def test_a_second_chat_resumes_after_the_system_prompt(synth_model, start_server):
    server = start_server(synth_model("tiny-qwen35"), "-c", 4096, "-np", 1, "-t", 1)
    dice = random.Random(1)

    def text(length):
        return "".join(dice.choices("0123456789", k=length))

    system = {"role": "system", "content": text(900)}
    for _ in range(2):
        messages = [system, {"role": "user", "content": text(500)}]
        reply = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    assert reply["timings"]["cache_n"] == 896
    assert metrics(server.port)["tessera_prompt_tokens_unresumed_total"] == 0


def test_agents_compute_little_more_than_they_must(synth_model, start_server):
    load = Workload(
        sessions=3, turns=1, calls=2, subagent_calls=1, system=520, subagent_system=260,
        question=20, result=(600, 700), reply=(2, 4), vocab=range(3, 256),
    )  # fmt: skip
    flags = (synth_model("tiny-llama"), "-c", 2048, "-np", 1)
    with_ram, without = (
        agent_loops(start_server(*flags, "--cache-ram", mib).port, load)["computed_over_ideal"]
        for mib in (64, 0)
    )
    assert 1 <= with_ram <= 1.15 < without
