"""Every device and kernel set gives llama.cpp's logprobs on the tiny models."""

import json

import pytest
from check_goldens import DEFAULT_GOLDENS, compare, sha256

GOLDENS = sorted(DEFAULT_GOLDENS.glob("*.json"))
WITH_EXPERTS = ("tiny-qwen3moe", "tiny-deepseek4")
SPLITS = [(path, "layer") for path in GOLDENS]
SPLITS += [(DEFAULT_GOLDENS / f"{name}.json", "expert") for name in WITH_EXPERTS]


@pytest.fixture
def check(synth_model, start_server):
    def run(path, *flags):
        golden = json.loads(path.read_text())
        model = synth_model(golden["preset"], seed=golden["seed"])
        assert sha256(model) == golden["sha256"], "the generator no longer makes the golden's model"
        server = start_server(model, *flags)
        passed, summary = compare(golden, server.port, timeout=120)
        print(summary)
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
def test_so_do_those_of_three_stages(path, device_pair, check):
    log = check(path, "--device", f"{device_pair},{device_pair.split(',')[0]}", "-ts", "1,1,1")
    # The other models have only one place at which they can be cut.
    assert log.count("placement: ") == (3 if path.stem in ("tiny-deepseek4", "tiny-qwen35") else 2)
