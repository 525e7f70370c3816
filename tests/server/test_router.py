"""Two replicas behind smg, a cache-aware router, started as docs/guide/scaling.md says."""

import json
import random
import re
import shlex
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from bench.serving import HOST, free_port, wait_until_healthy
from tests.server.conftest import ROUTES, asking, eventually

MANUAL = Path(__file__).parents[2] / "docs/guide/scaling.md"
NAME, KEY = "lamp", "k"
CLIENTS = 8


@pytest.fixture
def replicas(launch):
    both = [launch("-np", 2, "-a", NAME, "--api-key", KEY) for _ in range(2)]
    for replica in both:
        replica.http.headers["Authorization"] = f"Bearer {KEY}"
    return both


@pytest.fixture
def router(replicas):
    (recipe,) = re.findall(r"^smg (launch(?:.*\\\n)*.*)", MANUAL.read_text(), re.M)
    urls = iter(replica.url for replica in replicas)
    recipe = re.sub(r"http://\S+", lambda _: next(urls), recipe.replace("\\\n", ""))
    port = free_port()
    loopback = ["--host", HOST, "--port", port, "--prometheus-host", HOST]
    words = [*shlex.split(recipe.replace("$KEY", KEY)), *loopback, "--prometheus-port", free_port()]
    process = subprocess.Popen(
        [sys.executable, "-m", "smg.cli", *map(str, words), "--log-level", "warn"]
    )
    try:
        wait_until_healthy(process, port, 300)
        with httpx.Client(
            base_url=f"http://{HOST}:{port}",
            headers={"Authorization": f"Bearer {KEY}"},
            timeout=300,
            trust_env=False,
        ) as http:
            eventually(
                lambda: (
                    [w["is_healthy"] for w in http.get("/workers").json()["workers"]] == [True] * 2
                )
            )
            yield http
    finally:
        process.kill()
        process.wait()


def opening(seed):
    text = "".join(random.Random(seed).choices(string.ascii_lowercase + " ", k=200))
    return [{"role": "user", "content": text}]


def chat(router, messages, tokens, stream):
    """The usage of a reply, which must be whole."""
    body = {"model": NAME, "messages": messages, "max_tokens": tokens, "ignore_eos": True}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    response = router.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    if stream:
        *_, last, end = re.findall(r"^data: (.*)$", response.text, re.M)
        assert end == "[DONE]"
    usage = json.loads(last if stream else response.text)["usage"]
    assert usage["completion_tokens"] == tokens
    return usage


def test_conversations_stay_with_their_replica(router, replicas):
    def converse(seed):
        messages, reusable = opening(seed), 0
        for turn in range(4):
            usage = chat(router, messages, 4, stream=turn % 2)
            # Only the replica of the last turn has its pages, and each turn adds some.
            assert usage["prompt_tokens_details"]["cached_tokens"] == reusable
            assert usage["prompt_tokens"] // 64 * 64 > reusable
            reusable = usage["prompt_tokens"] // 64 * 64
            messages += [{"role": "assistant", "content": "Go on."}, *opening(f"{seed} {turn}")]

    conversations = 0
    with ThreadPoolExecutor(4) as pool:
        # New conversations go to either replica, so by chance a few may all get the same.
        while not all(replica.metrics()["tessera_cache_lookups_total"] for replica in replicas):
            assert conversations < 40, "one replica got every conversation"
            list(pool.map(converse, range(conversations, conversations + 4)))
            conversations += 4
    hits = sum(replica.metrics()["tessera_cache_hits_total"] for replica in replicas)
    assert hits == 3 * conversations


def test_each_dialect_passes_through(router):
    for path in ROUTES:
        body = asking(path, "a", model=NAME)
        if path == "/v1/responses":  # Here smg refuses fields that are not OpenAI's.
            body = {"model": NAME, "input": "a", "max_output_tokens": 16}
        assert router.post(path, json=body).raise_for_status().json()["model"] == NAME


def test_stopping_a_replica_under_load_loses_no_request(router, replicas):
    def client(seed):
        while all(replica.process.returncode is None for replica in replicas):
            chat(router, opening(seed), 300, stream=seed % 2)
        chat(router, opening(seed), 8, stream=seed % 2)  # Its replica may now be gone.

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        victim = replicas[0]
        try:
            victim, *_ = eventually(
                lambda: [r for r in replicas if r.metrics()["vllm:num_requests_waiting"]]
            )
        finally:
            victim.process.terminate()
            assert victim.process.wait(300) == 0
        for finished in clients:
            finished.result()
    assert "finish=length" in victim.log.read_text().partition("finishing the requests")[2]
