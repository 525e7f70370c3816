"""Every device and kernel set gives llama.cpp's logprobs on the tiny models."""

import json
import re

import pytest
from check_goldens import DEFAULT_GOLDENS, judge, measure, sha256, tolerance_for, verdict

from bench.synth import build_model, write_gguf

GOLDENS = sorted(DEFAULT_GOLDENS.glob("*.json"))
WITH_EXPERTS = ("tiny-qwen3moe", "tiny-deepseek4")
SPLITS = [(path, "layer") for path in GOLDENS]
SPLITS += [(DEFAULT_GOLDENS / f"{name}.json", "expert") for name in WITH_EXPERTS]


def kernel_sets(log):
    """Those that a server runs, as the goldens name them."""
    devices = re.findall(r"device: (\S+), .*, kernels (\w+)", log)
    return sorted({f"cpu-{kernels}" if name == "cpu" else kernels for name, kernels in devices})


@pytest.fixture
def check(synth_model, start_server):
    def run(path, *flags):
        golden = json.loads(path.read_text())
        model = synth_model(golden["preset"], seed=golden["seed"])
        assert sha256(model) == golden["sha256"], "the generator no longer makes the golden's model"
        server = start_server(model, *flags)
        sets, errors = kernel_sets(server.log.read_text()), measure(golden, server.port, 120)
        print("measured:", json.dumps({"preset": path.stem, "kernels": sets, "errors": errors}))
        passed, summary = verdict(errors, tolerance_for(golden, sets))
        assert passed, summary
        return server.log.read_text()

    return run


@pytest.mark.parametrize("path", GOLDENS, ids=lambda path: path.stem)
def test_logprobs_match_the_golden(path, target, check):
    check(path, *target.flags)


@pytest.mark.parametrize(("path", "mode"), SPLITS, ids=lambda value: getattr(value, "stem", value))
def test_so_do_those_of_two_devices(path, mode, device_pair, check):
    log = check(path, "--device", device_pair, "-sm", mode, "-ts", "1,1")
    assert log.count("placement: ") == 2 and (" experts: " in log) == (mode == "expert")


@pytest.mark.parametrize("path", GOLDENS, ids=lambda path: path.stem)
def test_so_do_those_of_a_tensor_split(path, target, check):
    if target.kernels == "scalar":
        pytest.skip("the scalar kernels are slow")
    pair = f"{target.device},{target.device}"
    log = check(path, "--device", pair, "--kernels", target.kernels, "-sm", "tensor", "-ts", "3,1")
    assert "75% of every layer" in log


@pytest.mark.parametrize("path", GOLDENS, ids=lambda path: path.stem)
def test_so_do_those_of_three_stages(path, device_pair, check):
    log = check(path, "--device", f"{device_pair},{device_pair.split(',')[0]}", "-ts", "1,1,1")
    # The other models have only one place at which they can be cut.
    assert log.count("placement: ") == (3 if path.stem in ("tiny-deepseek4", "tiny-qwen35") else 2)


def test_a_rope_base_that_is_slightly_wrong_fails_in_both_phases(start_server, tmp_path):
    golden = json.loads((DEFAULT_GOLDENS / "tiny-qwen3.json").read_text())
    model = build_model(golden["preset"])
    model.hparams["rope.freq_base"] *= 1.005
    write_gguf(model, golden["seed"], tmp_path / "model.gguf")
    server = start_server(tmp_path / "model.gguf", "--device", "cpu")
    tolerance = tolerance_for(golden, kernel_sets(server.log.read_text()))
    for errors in measure(golden, server.port, 120).values():
        passed, summary = judge(errors, tolerance)
        assert not passed, summary
