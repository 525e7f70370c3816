"""The flags of speculative decoding, as `inspect` reads them. It shares them with `serve`."""

import bisect
import json
import os
import subprocess
from dataclasses import replace

import pytest

from bench.synth import build_model, write_gguf
from tests.acceptance.modelfile import ModelFile


@pytest.fixture
def model(synth_model):
    return synth_model("tiny-llama")


@pytest.fixture
def inspect(tessera, model):
    """inspect(*flags, status) is the log."""

    def run(*flags, status=0, **variables):
        command = [tessera, "inspect", "-m", model, *map(str, flags)]
        env = os.environ | variables
        result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)
        assert result.returncode == status, result.stderr
        return result.stderr

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "--spec-type none",
        "--spec-type ngram-simple,ngram-map-k,ngram-map-k4v --spec-type=ngram-cache",
        "--spec-type ngram-mod,draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0.75",
        "--spec-type draft-simple,none",
        "--spec-default",
        "--draft-max 8 --draft-min 2 --draft-p-min 0.9",
        "--draft 15 --draft-n-min 15",
        "--draft-n 0 --draft-min 5",
    ],
)
def test_llama_servers_spellings_pass_in_silence(inspect, flags):
    assert inspect(*flags.split()) == ""


def test_long_drafts_are_lowered_and_still_adapt(inspect):
    most, least = inspect("--draft-max", 64, "--draft-min", 48).splitlines()
    assert "n-max 64 is lowered to 15" in most and "n-min 48 is lowered to 14" in least
    assert inspect("--draft-max", 16, "--draft-min", 16).count("16 is lowered to 15") == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--spec-type ngram-mod,medusa", "is not a type; use draft-mtp"),
        ("--spec-type --json", "needs a value"),
        ("--spec-type draft-simple", "needs a draft model: -md"),
        ("--draft-max 2 --draft-min 3", "n-min 3 is above"),
        ("--spec-draft-n-max -2", "--spec-draft-n-max"),
        ("--spec-draft-p-min nan", "from 0 to 1"),
    ],
)
def test_a_wrong_flag_is_named(inspect, flags, words):
    (line,) = inspect(*flags.split(), status=2).splitlines()
    assert words in line


def test_the_variables_work(inspect):
    assert "medusa" in inspect(status=2, TESSERA_SPEC_TYPE="ngram-mod, medusa\r")
    assert inspect("--spec-type", "none", TESSERA_SPEC_TYPE="medusa") == ""
    assert "absent.gguf" in inspect(status=1, TESSERA_MODEL_DRAFT="absent.gguf")


def test_a_named_drafter_is_read_unless_speculation_is_off(inspect):
    assert "absent.gguf" in inspect("-md", "absent.gguf", "--spec-type", "ngram-mod", status=1)
    assert inspect("--spec-draft-model", "absent.gguf", "--spec-type", "none") == ""


@pytest.fixture
def drafter(tmp_path):
    """drafter(**changes) is the path of a model like the target."""

    def write(**changes):
        write_gguf(replace(build_model("tiny-llama"), **changes), 2, tmp_path / "drafter.gguf")
        return tmp_path / "drafter.gguf"

    return write


def test_a_drafter_needs_the_models_tokenizer(inspect, model, drafter, tmp_path):
    like = build_model("tiny-llama")
    assert inspect("-md", drafter()) == ""
    larger = inspect("-md", drafter(vocab=like.vocab + 512), status=1)
    assert "drafter.gguf" in larger and f"it has {like.vocab + 512} tokens" in larger
    assert "another BOS" in inspect("-md", drafter(add_bos=not like.add_bos), status=1)
    other = ModelFile(model).with_markup(tmp_path / "other.gguf", ["<other>"])
    token = other.vocab.index("<other>")
    assert f'its token {token} is "<other>"' in inspect("-md", other.path, status=1)


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("qwen35-dflash-draft", "Lucebox"), ("eagle", "another kind"), ("gemma4_mtp", "ik_llama")],
)
def test_other_kinds_of_drafter_are_refused_by_name(inspect, drafter, architecture, kind):
    log = inspect("-md", drafter(arch=architecture), status=1)
    assert kind in log and "MTP head" in log and "lookup" in log


def test_the_placement_counts_the_drafter_that_serve_would_load(tessera, synth_model):
    def placement(preset, *flags):
        command = [tessera, "inspect", "-m", synth_model(preset), "--json", "--gpu-memory", "2"]
        return json.loads(subprocess.check_output([*command, *flags], timeout=300))["placement"][0]

    plain = placement("tiny-qwen35")
    assert placement("tiny-qwen35-mtp", "--spec-type", "none") == plain
    assert placement("tiny-qwen35-mtp") != plain
    assert placement("tiny-qwen35", "-md", synth_model("tiny-qwen35", seed=2)) != plain


def test_draft_mtp_needs_a_head(inspect):
    assert "no MTP head" in inspect("--spec-type", "draft-mtp", "--gpu-memory", 2, status=1)


def test_a_default_drafter_gives_way_to_a_model_that_just_fits(tessera, synth_model):
    def plan(mib, *flags):
        model, memory = synth_model("tiny-qwen35-mtp"), str(mib / 1024)
        command = [tessera, "inspect", "-m", model, "--json", "--gpu-memory", memory, "-c", "4096"]
        result = subprocess.run([*command, "-ngl", "all", *flags], capture_output=True, timeout=300)
        return result.returncode == 0 and json.loads(result.stdout)["placement"]

    off = ("--spec-type", "none")
    least = bisect.bisect(range(1024), False, key=lambda mib: bool(plan(mib, *off)))
    assert plan(least)
    assert plan(least) == plan(least, *off)
    assert not plan(least, "--spec-type", "draft-mtp")
