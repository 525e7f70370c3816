"""The drafter that `-hf` finds beside a model, and `-hfd`, against a mock hub."""

from dataclasses import replace

import pytest
from mock_hub import REPO, MockHub
from test_hub import Client

from bench.synth import build_model, mtp_head_of, write_gguf

MODEL, HEAD = "model-Q4_K_M.gguf", "mtp-model-Q8_0.gguf"
UNUSED = "drafter is not used"


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """contents(preset, seed, head, changes) is a file: a model, or only its MTP head."""
    path = tmp_path_factory.mktemp("drafters") / "out.gguf"

    def make(preset="tiny-qwen35", seed=1, head=False, **changes):
        model = mtp_head_of(build_model(f"{preset}-mtp")) if head else build_model(preset)
        write_gguf(replace(model, **changes), seed, path)
        return path.read_bytes()

    return make


@pytest.fixture
def hub(contents):
    hub = MockHub()
    hub.files = {MODEL: contents(), HEAD: contents(head=True)}
    yield hub
    hub.close()


@pytest.fixture
def client(tessera, tmp_path, hub):
    return Client(tessera, tmp_path, hub.url)


def downloaded(hub):
    return [request.path[1:] for request in hub.downloads()]


def test_a_head_comes_once_into_the_models_snapshot(client, hub):
    hub.files["mtp-model-BF16.gguf"] = hub.files["dflash-model-Q4_K_M.gguf"] = b"unwanted"
    path = client.fetch()
    assert (path.parent / HEAD).read_bytes() == hub.files[HEAD]
    assert client.fetch() == client.fetch(REPO, "--offline") == path
    assert downloaded(hub) == [MODEL, HEAD] and UNUSED not in client.log


@pytest.mark.parametrize(
    "flags", [["--spec-type", "none"], ["--spec-type", "ngram-mod"], ["--spec-draft-n-max", "0"]]
)
def test_no_head_comes_that_the_flags_rule_out(client, hub, flags):
    client.fetch(REPO, *flags)
    assert downloaded(hub) == [MODEL]


@pytest.mark.parametrize("preset", ["tiny-qwen3", "tiny-qwen35-mtp"])
def test_no_head_comes_for_a_model_that_cannot_use_one_or_has_one(client, hub, contents, preset):
    hub.files[MODEL] = contents(preset)
    client.fetch()
    assert not any(HEAD in request.path for request in hub.seen)


@pytest.mark.parametrize("flags", [[], ["--spec-type", "draft-dflash"]])
def test_another_drafter_comes_if_there_is_no_head_or_it_is_asked_for(client, hub, contents, flags):
    hub.files["eagle3-model-Q4_K_M.gguf"] = b"unwanted"
    hub.files["dflash-model-Q8_0.gguf"] = contents("tiny-dflash2")
    if not flags:
        del hub.files[HEAD]
    client.fetch(REPO, *flags)
    assert downloaded(hub) == [MODEL, "dflash-model-Q8_0.gguf"] and UNUSED not in client.log


def test_a_head_that_is_not_at_hand_stops_no_start(client, hub):
    path = client.fetch(REPO, "--spec-type", "none")
    hub.seen.clear()
    assert client.fetch(REPO, "--offline") == path and not hub.seen
    hub.status = 403
    assert client.fetch() == path and UNUSED in client.log
    hub.status, hub.tamper = None, lambda data: data[::-1]
    assert client.fetch() == path and UNUSED in client.log
    assert not (path.parent / HEAD).exists()


def test_another_models_head_is_not_downloaded(client, hub, contents):
    hub.files[HEAD] = contents(head=True, vocab=2 * build_model("tiny-qwen35").vocab)
    client.fetch()
    assert downloaded(hub) == [MODEL]
    assert UNUSED in client.log and "needs the model's tokenizer" in client.log
    assert "needs the model's tokenizer" in client.refusal(REPO, "--spec-type", "draft-mtp")


@pytest.mark.parametrize("suits", [True, False])
def test_a_server_drafts_with_the_head_or_starts_without(
    hub, contents, start_server, monkeypatch, tmp_path, suits
):
    if not suits:
        hub.files[HEAD] = contents("tiny-qwen35moe", head=True)
    for name in (
        "HF_HUB_CACHE",
        "HUGGINGFACE_HUB_CACHE",
        "HF_HUB_OFFLINE",
        "HF_TOKEN",
        "LLAMA_CACHE",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    server = start_server(None, "-hf", REPO, "--device", "cpu", "-t", 1, "-c", 256)
    assert downloaded(hub) == [MODEL, HEAD]
    assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 8})["choices"]
    log = server.log.read_text()
    assert ("lookup and an MTP head" in log, "only lookup, since" in log) == (suits, not suits)


@pytest.mark.parametrize(
    ("flags", "drafter"),
    [
        (["-hfd", REPO], HEAD),
        (["-hfd", f"{REPO}:Q4_0"], "mtp-model-Q4_0.gguf"),
        (["-hfd", f"{REPO}:Q4_0", "--spec-type", "draft-simple"], "small-Q4_0.gguf"),
        (["-hfd", REPO, "-md", "small-Q4_0.gguf"], "small-Q4_0.gguf"),
        (["-hfd", REPO, "-md", "mtp-model-Q4_0.gguf"], "mtp-model-Q4_0.gguf"),
    ],
)
def test_hfd_takes_a_head_unless_a_model_is_asked_for(client, hub, contents, flags, drafter):
    hub.files["small-Q4_0.gguf"] = contents(seed=2)
    hub.files["mtp-model-Q4_0.gguf"] = contents(seed=2, head=True)
    client.fetch(REPO, *flags)
    client.fetch(REPO, *flags, "--offline")
    assert downloaded(hub) == [MODEL, drafter]


def test_a_drafter_that_hfd_names_must_be_there_and_suit(client, hub, contents):
    client.fetch(REPO, "--spec-type", "none")
    assert "not in the cache" in client.refusal(REPO, "-hfd", REPO, "--offline")
    hub.files["small-Q4_0.gguf"] = contents(vocab=2 * build_model("tiny-qwen35").vocab)
    refusal = client.refusal(REPO, "-hfd", REPO, "-md", "small-Q4_0.gguf")
    assert "needs the model's tokenizer" in refusal and downloaded(hub) == [MODEL]
