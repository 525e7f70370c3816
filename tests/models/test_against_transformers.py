"""Each family's logprobs, on every device and kernel set, against transformers' in float32."""

import numpy as np
import pytest
from logprobs import SMOLLM2, Tolerance, decode, read_golden, score
from model_io import convert_to_gguf
from tiny_models import TINY_MODELS, write_tiny_model

# The weights are transformers' own. What differs is the rounding of operands and of the cache.
ROUNDING = Tolerance(mean=0.01, worst=0.08)


def check_golden(server, name):
    golden = read_golden(name)
    tokens, expected = golden["prompt"] + golden["reply"], np.array(golden["logprobs"])
    scored = score(server, tokens)
    ROUNDING.check("as a prompt", scored.table, expected)

    # Rounding may decide a near tie the other way. Decoding then goes on from the golden's choice.
    decoded = []
    while left := len(golden["reply"]) - len(decoded):
        reply = decode(server, tokens[:-left], left)
        for chosen, row in zip(reply.names, reply.table, strict=True):
            place = len(decoded) - len(golden["reply"])
            decoded.append(row)
            if chosen != scored.names[place]:
                _, best, second, *_ = expected[place]
                assert best - second < ROUNDING.worst, f"token {len(decoded)} is {chosen!r}"
                break
    ROUNDING.check("decoded", np.array(decoded), expected[-len(decoded) :])


@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_model_from_safetensors(name, target, start_server, tmp_path):
    check_golden(start_server(write_tiny_model(name, tmp_path / name), *target.flags), name)


# Llama 3's scaling is a table in GGUF, which the tiny-llama golden covers.
@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3"])
def test_tiny_model_from_gguf(name, target, start_server, tmp_path):
    model = convert_to_gguf(write_tiny_model(name, tmp_path / name), tmp_path / "model.gguf")
    check_golden(start_server(model, *target.flags), name)


@pytest.fixture
def fast_target(target):
    if str(target) == "cpu-scalar":
        pytest.skip("too slow for a whole model; these kernels run a cut of it")
    return target


@pytest.mark.usefixtures("smollm2_folder")
def test_smollm2_by_its_name_on_the_hub(fast_target, start_server):
    check_golden(start_server(None, "-hf", SMOLLM2, *fast_target.flags), "smollm2")


def test_smollm2_from_gguf(smollm2_gguf, fast_target, start_server):
    check_golden(start_server(smollm2_gguf, *fast_target.flags), "smollm2")
