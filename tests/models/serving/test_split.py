"""Two devices, through the command line. tests/goldens checks both modes against llama.cpp."""

import json
import subprocess

import numpy as np
import pytest
from logprobs import check_golden, decode, read_golden, score
from model_io import write_gguf
from saved_models import FAMILIES, write_folder
from tiny_models import write_tiny_model

PROMPT = [(7 * i) % 250 + 3 for i in range(300)]


@pytest.fixture
def run(tessera):
    def call(*words):
        return subprocess.run([tessera, *map(str, words)], capture_output=True, text=True)

    return call


@pytest.mark.parametrize("preset", ["tiny-quants", "tiny-gemma4-12b", "tiny-deepseek4"])
def test_a_layer_split_over_like_devices_changes_no_bit(preset, targets, synth_model, start_server):
    def logprobs(devices):
        server = start_server(synth_model(preset), "--device", devices, "-ub", 128, "-c", 1024)
        return np.concatenate([score(server, PROMPT).table, decode(server, PROMPT, 12).table])

    best = targets[0].device
    assert np.array_equal(logprobs(f"{best},{best}"), logprobs(best))


@pytest.mark.parametrize(
    "family",
    [
        *("qwen2", "qwen3_moe", "qwen3_next", "gemma3", "phi3", "glm4_moe", "glm4_moe_lite"),
        *("gpt_oss", "lfm2_moe", "minimax_m2", "nemotron_h"),
    ],
)
def test_a_tensor_split_of_safetensors(family, targets, tmp_path, start_server):
    pair = f"{targets[0].device},{targets[0].device}"
    if family in FAMILIES:
        folder = write_folder(read_golden(family), tmp_path)
    else:
        folder = write_tiny_model(family, tmp_path / "model")
    check_golden(start_server(folder, "--device", pair, "-sm", "row", "-ts", "1,2"), family)


def test_four_ranks_share_two_kv_heads(targets, synth_model, start_server):
    def logprobs(ranks):
        devices = ",".join([targets[0].device] * ranks)
        flags = ("--device", devices, "--tensor-parallel-size", ranks, "-c", 1024, "-t", 1)
        return score(start_server(synth_model("tiny-qwen3"), *flags), PROMPT).table

    assert np.abs(logprobs(4) - logprobs(1)).mean() < 0.02


def test_a_shape_that_cannot_be_shared_is_named(run, synth_model):
    flags = ("--device", "cpu,cpu,cpu", "-sm", "tensor")
    result = run("bench", "-m", synth_model("tiny-qwen35"), *flags)
    assert result.returncode == 1
    assert "3 devices cannot share 2 recurrent key heads" in result.stderr


def write_counts(path, counts):
    tensors = {"blk.1.ffn_down_exps.weight.counts": np.array(counts, np.float32).reshape(-1, 1)}
    write_gguf(path, {"general.type": "imatrix"}, tensors, "F32")
    return path


@pytest.mark.parametrize("flags", ["--n-cpu-moe 2", "-cmoe", "-ngl 1", "--routing-counts"])
def test_the_cpu_takes_a_part(flags, targets, tmp_path, start_server):
    words = flags.split()
    if flags == "--routing-counts":
        words += [write_counts(tmp_path / "counts.gguf", [1, 9, 0, 2, 7, 3]), "-sm", "expert"]
    folder = write_tiny_model("qwen3_moe", tmp_path / "model")
    server = start_server(folder, "--device", f"{targets[0].device},cpu", *words)
    assert server.log.read_text().count("placement: ") == 2
    check_golden(server, "qwen3_moe")


def test_counts_of_another_model_are_refused(run, tmp_path):
    folder = write_tiny_model("qwen3_moe", tmp_path / "model")
    counts = write_counts(tmp_path / "counts.gguf", [1, 2, 3])
    result = run("inspect", "-m", folder, "--gpu-memory", 24, "--routing-counts", counts)
    assert result.returncode == 1 and "is not 6 F32 counts" in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--device cpu,cpu,cpu -ngl 1",
        "--device cpu,",
        "--device cpu -ts 1,1",
        "--device cpu,cpu -ts 1,1,1",
        "--device cpu,cpu -ts 0,0",
        "--device cpu,cpu -ts 1,1 -ngl 1",
        "--device cpu,cpu -sm expert",
        "--device cpu,cpu -tp 3",
        "--device cpu,cpu -sm tensor -ngl 1",
        "--device cpu -mg 1",
    ],
)
def test_a_mistaken_placement_is_a_usage_error(flags, run, synth_model):
    assert run("bench", "-m", synth_model("tiny-llama"), *flags.split()).returncode == 2


def test_inspect_shows_the_placement(run, synth_model):
    def inspect(*flags):
        return run("inspect", "-m", synth_model("tiny-llama"), "--json", *flags)

    def devices(*flags):
        return [line.split()[0] for line in json.loads(inspect(*flags).stdout)["placement"][:-1]]

    assert devices("--gpu-memory", "24,16") == ["gpu:0"]
    assert devices("--gpu-memory", "24,16", "-ts", "1,1") == ["gpu:0", "gpu:1"]
    assert devices("--gpu-memory", "0.5,24,16", "-mg", "2") == ["gpu:2"]
    assert devices("--gpu-memory", "24,0,16", "-sm", "tensor") == ["gpu:0", "gpu:2"]
    assert devices("--gpu-memory", "24", "-ngl", "1") == ["gpu:0", "host"]
    refused = inspect("--gpu-memory", "0.1", "--host-memory", "0")
    assert refused.returncode == 1 and "is missing" in refused.stderr


@pytest.mark.parametrize(
    ("rules", "layers"),
    [
        ("exps=CPU", None),
        (".ffn_.*_exps.=CPU", None),
        (r"blk\.[01]\.ffn_(up|down)_exps\.weight=cpu", 2),
        (r"blk\.[1-9]\.=CUDA0,exps=CPU", 1),
    ],
)
def test_override_tensor_offloads_the_experts_that_it_matches(rules, layers, run, synth_model):
    def placement(*flags):
        model = synth_model("tiny-qwen3moe")
        result = run("inspect", "-m", model, "--json", "--gpu-memory", 24, *flags)
        return json.loads(result.stdout)["placement"]

    assert "the experts of" in placement("-ot", rules)[1]
    assert placement("-ot", rules) == placement(*(("-ncmoe", layers) if layers else ("-cmoe",)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-ot exps", "PATTERN=DEVICE"),
        ("-ot (exps=CPU", "no valid pattern"),
        ("-ot attn_q=CPU", "matches no experts"),
        ("-ot exps=CUDA1", "-ts"),
        ("--gpu-memory 11GB", "GiB, such as 11"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization"),
        ("--fit-target -1", "MiB"),
    ],
)
def test_a_mistaken_offload_flag_names_the_cause(flags, cause, run, synth_model):
    result = run("bench", "-m", synth_model("tiny-llama"), *flags.split())
    assert result.returncode == 2 and cause in result.stderr


def test_bench_shows_each_stage_of_each_step(run, synth_model, device_pair):
    flags = f"--device {device_pair} -ts 1,1 -p 96 -n 4 -np 3 -ub 32 -r 1 --timeline --json"
    result = run("bench", "-m", synth_model("tiny-llama"), *flags.split())
    prefill, decoded = json.loads(result.stdout)
    assert prefill["device"] == device_pair and len(prefill["timeline"]) == 3
    first, second = device_pair.split(",")
    groups = 1 if first == second != "cpu" else 2
    assert len(decoded["timeline"]) == 1 + 3 * groups  # The one-token prompts share a step.
    assert all(len(stages) == 2 for stages in prefill["timeline"])
