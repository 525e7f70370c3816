"""The vision encoders against transformers, through the chat route."""

import json

import numpy as np
import pytest
from logprobs import INT8_OPERANDS, LISTED, ROUNDING, Scores
from model_io import encode, write_gguf, write_safetensors
from tiny_vision import (
    FLASH_NEXT,
    MODELS,
    PROMPTS,
    QUESTION,
    SMOLVLM,
    converted_tensors,
    drawing,
    image_part,
    picture,
    read_golden,
    weights_of,
    write_converted,
    write_folder,
)

from bench.serving import request
from bench.synth import add_vision, build_model
from bench.synth import write_gguf as write_synthetic

CPU = ("--device", "cpu", "-t", 1)
SERVE = ("serve", "--port", 0, *CPU)
CHAT = "/v1/chat/completions"


def limits(name):
    """The tiny processors' sizes, which GGUF does not hold."""
    if name.startswith("qwen"):
        return ("--image-min-tokens", 4, "--image-max-tokens", 30)
    return ("--image-max-tokens", 70) if name.startswith("gemma4") else ()


def body_of(parts, **fields):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else image_part(picture(*part) if isinstance(part, tuple) else part)
        for part in parts
    ]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields


def ask(server, parts, count):
    """The greedy reply's Scores, and the prompt's length. Its first token comes from prefill."""
    fields = {"temperature": 0, "logprobs": True, "top_logprobs": LISTED}
    reply = server.post(CHAT, body_of(parts, max_tokens=count, **fields))
    rows = reply["choices"][0]["logprobs"]["content"]

    def name(entry):
        return bytes(entry["bytes"]).decode("latin-1")

    tops = [{name(entry): entry["logprob"] for entry in row["top_logprobs"]} for row in rows]
    return Scores([name(row) for row in rows], tops), reply["usage"]["prompt_tokens"]


def check_answer(server, parts, answer):
    actual, prompt_tokens = ask(server, parts, len(answer["top"]))
    pairs = zip(answer["top"], answer["logprobs"], strict=True)
    expected = Scores(
        [top[0] for top in answer["top"]], [dict(zip(*pair, strict=True)) for pair in pairs]
    )
    assert (prompt_tokens, actual.names) == (answer["prompt_tokens"], expected.names)
    ROUNDING.check("reply", actual, expected)
    return "".join(actual.names)


def check_golden(server, golden):
    for parts, answer in zip(PROMPTS, golden["answers"], strict=True):
        check_answer(server, parts, answer)


def image_tokens(server, size):
    with_image, without = (server.post(CHAT, body_of(parts)) for parts in ([size], [""]))
    return with_image["usage"]["prompt_tokens"] - without["usage"]["prompt_tokens"]


@pytest.mark.parametrize("name", [*MODELS, FLASH_NEXT])
def test_from_safetensors(name, target, start_server, tmp_path):
    golden = read_golden(name)
    check_golden(start_server(write_folder(golden, tmp_path), *target.flags), golden)


@pytest.mark.parametrize("name", MODELS)
def test_from_gguf(name, target, start_server, tmp_path):
    golden = read_golden(name)
    model, mmproj = write_converted(golden, tmp_path)
    check_golden(start_server(model, "--mmproj", mmproj, *limits(name), *target.flags), golden)


def test_flash_next_with_a_projector(target, start_server, tmp_path):
    golden = read_golden(FLASH_NEXT)
    mmproj = tmp_path / "projector.gguf"
    write_gguf(mmproj, golden["mmproj"]["metadata"], converted_tensors(golden, "mmproj"), "F16")
    flags = ("--mmproj", mmproj, *limits(FLASH_NEXT), *target.flags)
    check_golden(start_server(write_folder(golden, tmp_path / "model"), *flags), golden)


def test_a_projector_in_q8_0_is_like_its_values_in_f32(target, start_server, tmp_path):
    golden = read_golden("smolvlm")
    model, mmproj = write_converted(golden, tmp_path)
    tensors = converted_tensors(golden, "mmproj")
    for name, values in tensors.items():
        if values.ndim == 2:
            blocks = np.frombuffer(
                encode(values, "Q8_0"), [("scale", "<f2", 1), ("codes", "i1", 32)]
            )
            tensors[name] = (blocks["scale"].astype("<f4") * blocks["codes"]).reshape(values.shape)
    scores = []
    for kind in "Q8_0", "F32":
        write_gguf(path := mmproj.with_stem(kind), golden["mmproj"]["metadata"], tensors, kind)
        scores.append(ask(start_server(model, "--mmproj", path, *target.flags), PROMPTS[1], 1)[0])
    rounds_inputs = target.device == "cpu" and target.kernels != "scalar"
    (INT8_OPERANDS if rounds_inputs else ROUNDING).check("Q8_0", *scores)


def test_a_folder_in_bf16(target, start_server, tmp_path):
    """Gemma 4's ranges are then BF16 too, in tensors with no dimensions."""
    golden = read_golden("gemma4-e")
    tensors = {
        name: (values.view("<u4") & 0xFFFF0000).view("<f4")
        for name, values in weights_of(golden).items()
    }
    scores = []
    for kind in "BF16", "F32":
        folder = write_folder(golden, tmp_path / kind)
        write_safetensors(folder / "model.safetensors", tensors, kind)
        scores.append(ask(start_server(folder, *target.flags), PROMPTS[0], 1)[0])
    ROUNDING.check("BF16", *scores)


def test_an_old_projector_whose_up_and_down_are_swapped(start_server, tmp_path):
    golden = read_golden("gemma3")
    model, mmproj = write_converted(golden, tmp_path)
    tensors = {
        name.replace("_up.", "_down.") if "_up." in name else name.replace("_down.", "_up."): values
        for name, values in converted_tensors(golden, "mmproj").items()
    }
    write_gguf(mmproj, golden["mmproj"]["metadata"], tensors, "F16")
    check_golden(start_server(model, "--mmproj", mmproj, *CPU), golden)


def test_gemma3_with_the_names_that_transformers_now_saves(start_server, tmp_path):
    golden = read_golden("gemma3")
    tensors = {name.replace("vision_model.", ""): x for name, x in weights_of(golden).items()}
    write_safetensors(write_folder(golden, tmp_path) / "model.safetensors", tensors, "F32")
    check_golden(start_server(tmp_path, *CPU), golden)


def test_qwen_with_the_preprocessor_config_that_was_published(start_server, tmp_path):
    golden = read_golden("qwen3_vl")
    files = golden["files"]
    files["preprocessor_config.json"] = files.pop("processor_config.json")["image_processor"]
    check_golden(start_server(write_folder(golden, tmp_path), *CPU), golden)


@pytest.mark.parametrize(
    ("name", "flags", "size", "tokens"),
    [
        ("qwen3_5", (), (640, 320), 7 * 3),
        ("qwen3_5", ("--image-max-tokens", 200), (640, 320), 20 * 10),
        ("qwen3_5", ("--image-min-tokens", 50), (64, 32), 10 * 5),
        ("qwen3_5", ("--image-min-tokens", 10, "--image-max-tokens", 10), (20, 20), 3 * 3),
        ("qwen3_5", ("--image-max-tokens", 10), (5, 1000), 10),
        ("gemma4", ("--image-max-tokens", 32), (200, 100), 8 * 4),
        ("gemma4", (), (10000, 3), 70),
        ("gemma4_unified", (), (3, 10000), 70),
        ("gemma3", (), (10000, 3), 16 + 4),
        ("smolvlm", ("--image-max-tokens", 44), (500, 500), 9 + 1),
    ],
)
def test_tokens_of_an_image(name, flags, size, tokens, start_server, tmp_path):
    server = start_server(write_folder(read_golden(name), tmp_path), *CPU, *flags)
    assert image_tokens(server, size) == tokens + 2  # Each family has a token on either side.


def test_qwens_default_limit_is_capped(start_server, tmp_path):
    model = write_folder(read_golden("qwen3_5"), tmp_path)
    for name in "preprocessor_config.json", "processor_config.json":
        (model / name).unlink(missing_ok=True)
    (model / "preprocessor_config.json").write_text(f'{{"max_pixels": {1 << 24}}}')
    assert "at most 2048 tokens an image" in start_server(model, *CPU).log.read_text()


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [("qwen3_5", (10000, 3), "200 times"), ("gemma3", (1, 70000), "65535")],
)
def test_a_shape_that_the_model_cannot_take_is_refused(name, size, cause, start_server, tmp_path):
    server = start_server(write_folder(read_golden(name), tmp_path), *CPU)
    status, reply = request(server.port, CHAT, body_of([size]), 60)
    assert status == 400 and cause in json.loads(reply)["error"]["message"]


@pytest.mark.parametrize(
    ("text", "vision", "keys", "cause"),
    [
        ("gemma3", "qwen3_5", {}, "does not fit"),
        ("qwen3_5", "qwen3_vl", {}, "2 deepstack layers"),
        ("qwen3_vl", "qwen3_5", {}, "0 deepstack layers"),
        ("gemma3", "gemma3", {"clip.vision.projection_dim": 2560}, "hidden size 2560"),
        ("gemma3", "gemma3", {"clip.projector_type": "pixtral"}, "pixtral"),
        ("gemma3", "gemma3", {"clip.vision.block_count": 1}, "v.blk.1."),
        ("gemma3", "gemma3", {"clip.vision.block_count": 1 << 28}, "block_count"),
        ("gemma3", "gemma3", {"clip.vision.attention.head_count": 5}, "5 heads"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused(text, vision, keys, cause, refusal, tmp_path):
    model, _ = write_converted(read_golden(text), tmp_path / "text")
    golden = read_golden(vision)
    golden["mmproj"]["metadata"] |= keys
    _, mmproj = write_converted(golden, tmp_path / "vision")
    assert cause in refusal(*SERVE, "-m", model, "--mmproj", mmproj)


def test_a_limit_past_the_position_table_is_refused(refusal, tmp_path):
    model, mmproj = write_converted(read_golden("gemma4_unified"), tmp_path)
    assert "up to 80" in refusal(*SERVE, "-m", model, "--mmproj", mmproj, "--image-max-tokens", 81)


def test_published_widths_agree_with_the_cpu(gpu_target, start_server, tmp_path):
    """4,304 columns are no whole number of a GPU's tiles, and 1,040 patches of its pages."""
    model = build_model("tiny-qwen35")
    write_synthetic(add_vision(model), 1, tmp_path / "projector.gguf")
    write_synthetic(model, 1, tmp_path / "model.gguf")
    flags = (tmp_path / "model.gguf", "--mmproj", tmp_path / "projector.gguf")
    devices = gpu_target.flags, ("--device", "cpu")
    scores = (ask(start_server(*flags, *device), [(640, 416)], 1)[0] for device in devices)
    ROUNDING.check("on the GPU", *scores)


def test_the_trained_smolvlm_describes_a_drawing(from_hub, start_server):
    server = start_server(
        from_hub(SMOLVLM), "--device", "cpu", "--image-max-tokens", 320, "-c", 512
    )
    text = check_answer(server, [drawing(), QUESTION], read_golden("smolvlm-256m"))
    assert all(word in text.lower() for word in ("red", "circle", "blue", "square"))
