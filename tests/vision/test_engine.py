"""With images too, chunks, other requests, drafts, splits and the cache's tiers change no bit."""

import bisect
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny_vision import image_part, picture, read_golden, write_converted, write_folder

from bench.soak import metrics
from bench.synth import add_vision, build_model, write_gguf

# M-RoPE with deepstack, with state, and with an indexer; bidirectional everywhere, and in
# windows; causal with per-layer embeddings.
MODELS = ["qwen3_vl", "qwen3_5", "qwen4_exp", "gemma3", "gemma4", "gemma4-e"]
CHAT = "/v1/chat/completions"
ALONE = ("-np", 1, "--spec-type", "none")
WORDS = "so it goes on and on. "


def question(first=0, text=WORDS * 7):
    """A user's message with three images, of which the last two are adjacent."""
    images = [image_part(picture(150 + first + i, 90 + 40 * i)) for i in range(3)]
    said = {"type": "text", "text": text}
    return {"role": "user", "content": [images[0], said, *images[1:], said, said]}


def ask(server, *messages, **fields):
    """The reply's logprobs, and the tokens that were cached."""
    body = {"messages": messages, "max_tokens": 40, "temperature": 0, "ignore_eos": True}
    reply = server.post(CHAT, body | {"logprobs": True} | fields)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"]["content"], cached


def encoded(server):
    return server.log.read_text().count("encoded an image")


@pytest.fixture
def start(start_server, targets, tmp_path):
    """start(name, *flags) serves a tiny model on the best device, or on two of it."""

    def start(name, *flags, devices=1):
        folder = tmp_path / name
        if not folder.exists():
            write_folder(read_golden(name), folder)
        device = ",".join([targets[0].device] * devices)
        return start_server(folder, "--device", device, "-t", 1, "-v", *flags)

    return start


@pytest.mark.parametrize("name", MODELS)
def test_a_reply_has_the_same_bits_however_it_is_batched(name, start):
    questions = [question(10 * i, WORDS * i) for i in range(1, 7)]
    idle = start(name, *ALONE)
    alone = [ask(idle, own, cache_prompt=False)[0] for own in questions]
    assert len({str(reply) for reply in alone}) == len(questions)

    flags = ("-ub", 40, "-np", 6, "-c", 1024, "--draft-min", 3, "--draft-max", 3)
    crowded = start(name, *flags, "-sm", "layer", "-ts", "1,1", devices=2)
    with ThreadPoolExecutor(len(questions)) as pool:
        for _ in range(2):
            assert list(pool.map(lambda own: ask(crowded, own)[0], questions)) == alone
    assert metrics(crowded.port)["tessera_prompt_tokens_cached_total"] > 0


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_a_tensor_split_sees_the_same_images(name, start):
    whole = ask(start(name, *ALONE), question(), max_tokens=4)[0]
    split = ask(start(name, "-sm", "tensor", devices=2), question(), max_tokens=4)[0]
    assert [row["logprob"] for row in split] == pytest.approx(
        [row["logprob"] for row in whole], abs=0.03
    )


@pytest.mark.parametrize("name", ["tiny-qwen35-mtp", "tiny-qwen4exp-mtp"])
def test_an_mtp_head_changes_no_bit(name, start_server, targets, tmp_path):
    model = build_model(name)
    write_gguf(add_vision(model), 1, tmp_path / "projector.gguf")
    write_gguf(model, 1, tmp_path / "model.gguf")
    flags = (tmp_path / "model.gguf", "--mmproj", tmp_path / "projector.gguf", *targets[0].flags)
    drafting = start_server(*flags, "--draft-min", 3, "--draft-max", 3)
    assert ask(drafting, question()) == ask(start_server(*flags, *ALONE), question())
    assert "draft_n" in drafting.post(CHAT, {"messages": [question()], "max_tokens": 9})["timings"]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_images_are_cached_by_their_contents_also_on_the_disk(name, start, tmp_path):
    disk = ("--cache-dir", tmp_path / "cache")
    server = start(name, *disk)
    reply, _ = ask(server, question())
    assert encoded(server) == 3

    later = [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "And?"}]
    _, cached = ask(server, question(), *later)
    assert cached >= 256 and encoded(server) == 3

    # The first image has as many tokens, but other pixels.
    changed = question()
    changed["content"][0] = image_part(picture(150, 90).rotate(180))
    other, cached = ask(server, changed)
    assert cached == 0 and other != reply and encoded(server) == 4

    deadline = time.monotonic() + 60
    while not list(disk[1].glob("*.state" if name == "qwen3_5" else "*")):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    restarted = start(name, *disk)
    again, cached = ask(restarted, question())
    assert again == reply and cached >= 256 and encoded(restarted) == 0


def test_the_encoder_sleeps_and_wakes_with_its_model(start):
    server = start("qwen3_vl", "--sleep-idle-seconds", 1)
    ask(server, question())
    deadline = time.monotonic() + 60
    while "went to sleep" not in server.log.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert ask(server, question(10)) == ask(start("qwen3_vl"), question(10))


def test_a_family_that_takes_no_images_refuses_a_projector(refusal, synth_model, tmp_path):
    _, projector = write_converted(read_golden("qwen3_5"), tmp_path)
    words = ("serve", "--port", 0, "-m", synth_model("tiny-lfm2moe"), "--mmproj", projector)
    assert "model takes no images" in refusal(*words, "--device", "cpu")


@pytest.mark.parametrize("flags", [(), ("-ngl", "all")])
def test_an_encoder_that_nobody_named_gives_its_vram_to_the_model(tessera, tmp_path, flags):
    folder = write_folder(read_golden("qwen3_vl"), tmp_path / "model")

    def plan(mib, *more):
        command = [tessera, "inspect", "-m", folder, "--json", "--gpu-memory", str(mib / 1024)]
        done = subprocess.run([*command, "-c", "4096", *flags, *more], capture_output=True)
        return json.loads(done.stdout)["placement"][:-1] if done.returncode == 0 else None

    ample = plan(4096)
    assert ample == plan(4096, "--no-mmproj")
    least = bisect.bisect(range(4096), False, key=lambda mib: plan(mib, "--no-mmproj") == ample)
    *placed, moved = plan(least)
    assert placed == ample and "the vision encoder runs on the CPU" in moved
    assert plan(least, "--no-mmproj-offload") == ample
    named = plan(least, "--mmproj", folder)
    assert named != ample and "vision" not in str(named)
