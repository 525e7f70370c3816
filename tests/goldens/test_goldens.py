"""Every device and kernel set gives llama.cpp's logprobs on the tiny models."""

import json

import pytest
from check_goldens import DEFAULT_GOLDENS, compare, sha256


@pytest.mark.parametrize("path", sorted(DEFAULT_GOLDENS.glob("*.json")), ids=lambda path: path.stem)
def test_logprobs_match_the_golden(path, target, synth_model, start_server):
    golden = json.loads(path.read_text())
    model = synth_model(golden["preset"], seed=golden["seed"])
    assert sha256(model) == golden["sha256"], "the generator no longer makes the golden's model"
    passed, summary = compare(golden, start_server(model, *target.flags).port, timeout=120)
    print(summary)
    assert passed, summary
