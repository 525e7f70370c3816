"""A GPU that uses weights from the host's memory, through the command line."""

import re

import numpy as np
import pytest
from logprobs import check_golden, decode, read_golden, score
from saved_models import write_folder
from tiny_models import write_tiny_model

PROMPT = [(7 * i) % 250 + 3 for i in range(700)]
FAMILIES = [
    "tiny-quants",
    "tiny-qwen3moe",
    "tiny-gemma4",
    "tiny-qwen35moe",
    "tiny-qwen4exp",
    "tiny-deepseek4-q2",
    "tiny-gpt-oss",
    "tiny-nemotron",
]


@pytest.fixture
def gpu(targets):
    if targets[0].device == "cpu":
        pytest.skip("there is no GPU")
    return targets[0].device


@pytest.mark.parametrize("preset", FAMILIES)
def test_invariant_offload_changes_no_bit(preset, gpu, synth_model, start_server):
    def logprobs(*flags):
        common = ("--device", gpu, "--kernels", "invariant", "-ub", 320, "-c", 2048, "-t", 2)
        server = start_server(synth_model(preset), *common, *flags)
        assert ("offload: 100% pinned" in server.log.read_text()) == bool(flags)
        prompts = (PROMPT, PROMPT[:3])
        replies = [decode(server, prompt, 12).table for prompt in prompts]
        return np.concatenate([score(server, PROMPT).table, *replies])

    assert np.array_equal(logprobs("-ngl", 1, "--cpu-moe"), logprobs())


def test_the_first_of_two_stages_offloads(gpu, synth_model, start_server):
    def logprobs(*flags):
        common = ("--kernels", "invariant", "-c", 2048, "-t", 2)
        server = start_server(synth_model("tiny-qwen35moe"), *common, *flags)
        return decode(server, PROMPT, 12).table, server.log.read_text()

    split, log = logprobs("--device", f"{gpu},{gpu}", "--n-cpu-moe", 1)
    assert log.count("placement: ") == 3 and "the experts of 1 layers" in log
    assert np.array_equal(split, logprobs("--device", gpu)[0])


@pytest.mark.parametrize("name", ["gpt_oss", "nemotron_h"])
def test_the_cpu_shares_experts_with_biases_or_no_gate(name, gpu, tmp_path, start_server):
    folder = write_folder(read_golden(name), tmp_path)
    check_golden(start_server(folder, "--device", gpu, "-t", 2, "-cmoe"), name)


@pytest.mark.parametrize("flags", ["-ngl 1", "-ngl 1 -cmoe", r"-ot blk\.1\.ffn_.*_exps=CPU"])
def test_the_cpu_shares_the_work(flags, gpu, tmp_path, start_server):
    folder = write_tiny_model("qwen3_moe", tmp_path / "model")
    server = start_server(folder, "--device", gpu, "-t", 2, *flags.split())
    assert "placement: host memory has" in server.log.read_text()
    check_golden(server, "qwen3_moe")
    hits = re.search(r"^tessera_expert_cache_hits_total (\d+)", server.get("/metrics"), re.M)
    assert int(hits[1]) > 0
