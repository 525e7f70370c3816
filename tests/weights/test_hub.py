"""`-hf` against a mock hub, through `tessera inspect`."""

import fcntl
import json
import os
import re
import resource
import shutil
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest
from mock_hub import REPO, MockHub, checksum
from model_io import gguf_contents, write_gguf
from tiny_models import write_tiny_model

from bench import synth
from tests.vision.tiny_vision import read_golden, write_converted

FOLDER = "models--owner--model"
FILE = "model-Q4_K_M.gguf"
PATIENCE = 60
INDEX = "model.safetensors.index.json"
LAST_SHARD = "model-00003-of-00003.safetensors"


@pytest.fixture(scope="module")
def sharded_folder(tmp_path_factory):
    """The contents of each file."""
    folder = write_tiny_model("llama", tmp_path_factory.mktemp("llama"))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    """gguf(name, shard, shards, changes to the metadata) is a file's contents."""
    folder = write_tiny_model("mistral", tmp_path_factory.mktemp("mistral"))
    metadata, tensors = gguf_contents(folder)

    def make(name, shard=0, shards=1, changes=None):
        keys = {"general.name": name, "split.no": shard, "split.count": shards}
        keys |= changes or {}
        part = dict(list(tensors.items())[shard::shards])
        write_gguf(folder / "out.gguf", keys if shard else metadata | keys, part, "F16")
        return (folder / "out.gguf").read_bytes()

    return make


class Client:
    """Runs tessera in a home of its own."""

    def __init__(self, tessera, home, endpoint):
        self.tessera, self.home = tessera, home
        kept = {key: os.environ[key] for key in ("PATH", "LD_LIBRARY_PATH") if key in os.environ}
        self.environment = {**kept, "HOME": str(home), "HF_ENDPOINT": endpoint}
        self.cache = home / ".cache/huggingface/hub"
        self.before_exec = None
        self.blobs = self.cache / FOLDER / "blobs"

    def start(self, name=REPO, *flags, **variables):
        return subprocess.Popen(
            [self.tessera, "inspect", "--json", "-hf", name, *flags],
            env={**self.environment, **{key: str(value) for key, value in variables.items()}},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=self.before_exec,
        )

    def finish(self, process):
        """The model's path."""
        output, self.log = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0, self.log
        return Path(json.loads(output)["path"])

    def fetch(self, name=REPO, *flags, **variables):
        return self.finish(self.start(name, *flags, **variables))

    def refusal(self, name=REPO, *flags, **variables):
        process = self.start(name, *flags, **variables)
        _, log = process.communicate(timeout=PATIENCE)
        assert process.returncode == 1
        (line,) = (line for line in log.splitlines() if not line.startswith("downloading"))
        return line


@pytest.fixture
def hub(gguf):
    hub = MockHub()
    hub.files[FILE] = gguf("default")
    yield hub
    hub.close()


@pytest.fixture
def client(tessera, tmp_path, hub):
    return Client(tessera, tmp_path, hub.url)


def partial_file(client, hub):
    client.blobs.mkdir(parents=True, exist_ok=True)
    return client.blobs / f"{checksum(FILE, hub.files[FILE])}.incomplete"


def leave_partial(client, hub, data):
    partial_file(client, hub).write_bytes(data)


def assert_resumes_from(offset, client, hub):
    """The cache offers nothing yet, and the next download completes it."""
    assert "not in the cache" in client.refusal(HF_HUB_OFFLINE=1)
    hub.seen.clear()
    assert client.fetch().read_bytes() == hub.files[FILE]
    assert [request.offset for request in hub.downloads()] == [offset]


def test_a_download_lands_in_the_standard_layout_and_happens_once(hub, client):
    path = client.fetch(HF_ENDPOINT=hub.url + "/")
    assert path == client.cache / FOLDER / "snapshots" / hub.commit / FILE
    assert os.readlink(path) == f"../../blobs/{checksum(FILE, hub.files[FILE])}"
    assert path.read_bytes() == hub.files[FILE]
    assert (client.cache / FOLDER / "refs/main").read_text() == hub.commit
    assert f"{FILE}: 100%" in client.log
    assert client.fetch() == path
    assert len(hub.downloads()) == 1


def test_a_quantisation_brings_its_shards_and_nothing_else(hub, client, gguf):
    shards = [f"q 8/model+-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    hub.files |= {"mmproj-Q8_0.gguf": gguf("vision"), "README.md": b"#"}
    hub.files |= {name: gguf(name, i, 2) for i, name in enumerate(shards)}
    assert client.fetch(f"{REPO}:q8_0").match(shards[0])
    assert [request.path[1:] for request in hub.downloads()] == shards
    line = client.refusal(f"{REPO}:Q2_K")
    assert "Q2_K" in line and FILE in line and "mmproj" not in line


def test_serving_brings_the_projector_unless_it_is_unwanted(
    hub, client, start_server, monkeypatch, tmp_path
):
    model, projector = write_converted(read_golden("qwen3_vl"), tmp_path / "converted")
    hub.files = {FILE: model.read_bytes(), "mmproj-F16.gguf": projector.read_bytes()}
    hub.files |= {"mmproj-BF16.gguf": b"x", "other/mmproj-F16.gguf": b"x"}
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(client.cache))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    for flags, sees in (["--no-mmproj"], False), ([], True), (["--offline"], True):
        server = start_server(None, "-hf", REPO, "--device", "cpu", "-c", 256, *flags)
        assert json.loads(server.get("/props"))["modalities"]["vision"] == sees
        assert [r.path[1:] for r in hub.downloads()] == [FILE, "mmproj-F16.gguf"][: 1 + sees]


def test_the_processors_and_the_poolers_files_come_too(hub, client, sharded_folder):
    wanted = ["chat_template.json", "preprocessor_config.json", "1_Pooling/config.json"]
    hub.files = sharded_folder | dict.fromkeys([*wanted, "onnx/config.json"], b"{}")
    folder = client.fetch()
    assert all((folder / name).exists() for name in wanted) and not (folder / "onnx").exists()


def test_a_safetensors_repository_brings_what_its_index_names(hub, client, sharded_folder):
    wanted = {**sharded_folder, "generation_config.json": b"{}", "chat_template.jinja": b""}
    hub.files = {**wanted, "consolidated.safetensors": b"x", "model.bin": b"x"}
    folder = client.fetch()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == wanted
    assert client.fetch(HF_HUB_OFFLINE=1) == folder
    (folder / LAST_SHARD).unlink()
    assert "not in the cache" in client.refusal(HF_HUB_OFFLINE=1)
    assert "leave out the :QUANT" in client.refusal(f"{REPO}:Q8_0")


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_resumes(hub, client, ranges):
    hub.ranges = ranges
    leave_partial(client, hub, hub.files[FILE][:1000])
    assert client.fetch().read_bytes() == hub.files[FILE]
    assert [request.offset for request in hub.downloads()] == [1000]


def test_a_broken_connection_is_picked_up(hub, client):
    hub.break_after = piece = len(hub.files[FILE]) // 3 + 1
    assert client.fetch().read_bytes() == hub.files[FILE]
    assert [request.offset for request in hub.downloads()] == [0, piece, 2 * piece]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_download_keeps_what_it_has(hub, client, ending):
    hub.stall_after, partial = 5000, partial_file(client, hub)
    hub.open.clear()
    client.before_exec = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    process = client.start()
    while not (partial.exists() and partial.stat().st_size == 5000):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(ending)
    process.communicate(timeout=PATIENCE)
    hub.stall_after = None
    hub.open.set()
    assert_resumes_from(5000, client, hub)


def test_a_download_that_gets_no_further_gives_up(hub, client):
    hub.ranges, hub.break_after = False, 5000
    assert f"cannot download '{FILE}'" in client.refusal().replace('"', "'")
    hub.ranges, hub.break_after = True, None
    assert_resumes_from(5000, client, hub)


def test_a_file_larger_than_the_disk_is_refused_before_its_download(hub, client):
    hub.announced_size = 1 << 60
    assert "is free; HF_HOME moves the cache" in client.refusal()
    assert not hub.downloads()


def test_a_disk_that_fills_up_is_named(hub, client):
    partial_file(client, hub).symlink_to("/dev/full")
    assert "No space left on device" in client.refusal()
    partial_file(client, hub).unlink()
    assert_resumes_from(0, client, hub)


def test_a_write_that_fails_half_way_leaves_a_download_to_resume(hub, client):
    client.before_exec = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    assert "cannot be written: File too large" in client.refusal()
    client.before_exec = None
    assert_resumes_from(5000, client, hub)


@pytest.mark.parametrize("size", [1000, 5_000_000])
def test_a_damaged_partial_file_is_fetched_afresh(hub, client, size):
    leave_partial(client, hub, bytes(size))
    assert client.fetch().read_bytes() == hub.files[FILE]


@pytest.mark.parametrize(
    ("tamper", "cause"), [(lambda d: d[::-1], "checksum"), (lambda d: d + b"!", "sent more")]
)
def test_wrong_bytes_never_enter_the_cache(hub, client, tamper, cause):
    hub.tamper = tamper
    assert cause in client.refusal()
    assert all(path.suffix == ".incomplete" for path in client.blobs.iterdir())
    hub.tamper = lambda data: data
    assert client.fetch().read_bytes() == hub.files[FILE]


def test_two_processes_share_one_download(hub, client):
    hub.open.clear()
    first = client.start()
    while not hub.downloads():
        assert first.poll() is None
        time.sleep(0.01)
    lock = client.cache / ".locks" / FOLDER / f"{checksum(FILE, hub.files[FILE])}.lock"
    with lock.open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    second = client.start()
    assert "waiting for another process" in second.stderr.readline()
    hub.open.set()
    assert client.finish(first) == client.finish(second)
    assert len(hub.downloads()) == 1


def test_the_token_goes_to_the_hub_alone(hub, client):
    hub.token = "hf_secret"
    assert "set HF_TOKEN" in client.refusal()
    assert "hf_wrong" not in client.refusal(HF_TOKEN="hf_wrong")
    client.fetch(HF_TOKEN="hf_secret")
    assert {request.authorization for request in hub.seen if request.host == "storage"} == {None}
    client.fetch(REPO, "--hf-token", "hf_secret", HF_TOKEN="hf_wrong")
    assert "cached copy" not in client.log


def test_hf_home_holds_the_token_and_the_cache(hub, client):
    hub.token = "hf_secret"
    home = client.home / "elsewhere"
    home.mkdir()
    (home / "token").write_bytes(b"\xef\xbb\xbfhf_secret\r\n")
    assert client.fetch(HF_HOME="~/elsewhere").is_relative_to(home / "hub")
    assert client.fetch(HF_HOME=home, HF_HUB_CACHE=home / "big").is_relative_to(home / "big")
    assert "cannot be created" in client.refusal(HF_HOME=home, HF_HUB_CACHE=home / "token")


def test_offline_asks_nobody(hub, client):
    assert "HF_HUB_OFFLINE" in client.refusal(HF_HUB_OFFLINE="True")
    assert not hub.seen
    path = client.fetch(HF_HUB_OFFLINE=0)
    hub.seen.clear()
    assert client.fetch(HF_HUB_OFFLINE=1) == client.fetch(REPO, "--offline") == path
    assert "not in the cache" in client.refusal(f"{REPO}:Q8_0", HF_HUB_OFFLINE=1)
    assert not hub.seen


def test_the_cache_serves_when_the_hub_does_not(hub, client):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"cannot reach {down}" in client.refusal(HF_ENDPOINT=down)
        path = client.fetch()
        assert client.fetch(HF_ENDPOINT=down) == path
    for hub.status in (503, 200):  # An outage, and a captive portal.
        assert client.fetch() == path
        assert "using the cached copy" in client.log


@pytest.mark.parametrize("fault", ["outage", "limit", "disk", "damaged", "unsupported", "gone"])
def test_the_cache_serves_when_a_newer_copy_cannot_be_had(hub, client, gguf, fault):
    path = client.fetch(f"{REPO}:Q4_K_M")
    hub.commit, hub.files[FILE] = "d" * 40, gguf("newer")
    if fault == "outage":
        hub.failures["storage"] = [(503, {})] * 100
    elif fault == "limit":
        hub.failures["hub"] = [(429, {"Retry-After": 300})]
    elif fault == "disk":
        client.before_exec = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    elif fault == "damaged":
        hub.tamper = lambda data: data[::-1]
    elif fault == "unsupported":
        hub.files[FILE] = gguf("newer", changes={"general.architecture": "falcon"})
    else:
        hub.files = {"model-Q2_K.gguf": gguf("smaller")}
    assert client.fetch(f"{REPO}:Q4_K_M") == path
    assert "using the cached copy" in client.log


def forget_listings(client):
    """The cache is then as huggingface_hub, or an earlier tessera, leaves it."""
    shutil.rmtree(client.cache / FOLDER / ".tessera")


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("host", ["hub", "storage"])
def test_another_quantisation_does_not_stand_in(hub, client, gguf, host, foreign):
    hub.files["model-IQ1_S.gguf"] = gguf("smallest")
    client.fetch(f"{REPO}:IQ1_S")
    if foreign:
        forget_listings(client)
    hub.failures[host] = [(429, {"Retry-After": 3})]
    assert client.fetch().name == FILE


def test_a_listing_disproves_a_guess(hub, client, gguf):
    hub.files["model-IQ1_S.gguf"] = gguf("smallest")
    path = client.fetch(f"{REPO}:IQ1_S")
    forget_listings(client)
    assert client.fetch(REPO, "--offline") == path
    hub.tamper = lambda data: data[::-1]
    assert "checksum" in client.refusal()
    assert "not in the cache" in client.refusal(REPO, "--offline")


def test_a_cached_draft_does_not_stand_in(hub, client, gguf):
    hub.files = {"m-MTP-Q8_0.gguf": gguf("draft"), "m-Q8_0.gguf": gguf("model")}
    draft = client.fetch(REPO, "--hf-file", "m-MTP-Q8_0.gguf")
    for name in (REPO, f"{REPO}:Q8_0"):
        assert "not in the cache" in client.refusal(name, "--offline")
    assert client.fetch(f"{REPO}:MTP-Q8_0", "--offline") == draft


def test_the_last_choice_serves_when_a_better_one_cannot_be_had(hub, client, gguf):
    better, hub.files = hub.files, {"model-Q8_0.gguf": gguf("larger")}
    path = client.fetch()
    hub.commit, hub.files, hub.tamper = "d" * 40, hub.files | better, lambda data: data[::-1]
    assert client.fetch() == path


@pytest.mark.parametrize("saved", [None, "{", '{"version": 2, "files": []}'])
def test_a_cache_without_a_readable_listing_serves(hub, client, saved):
    path = client.fetch()
    listing = client.cache / FOLDER / ".tessera" / f"{hub.commit}.json"
    assert json.loads(listing.read_text()) == {"version": 1, "files": [FILE]}
    if saved is None:
        forget_listings(client)
    else:
        listing.write_text(saved)
    assert client.fetch(REPO, "--offline") == path
    hub.commit, hub.files[FILE] = "d" * 40, hub.files[FILE] + bytes(32)
    hub.tamper = lambda data: data[::-1]
    assert client.fetch() == path


def test_half_a_download_does_not_hide_a_complete_copy(hub, client, gguf):
    hub.files = {"model-Q8_0.gguf": gguf("larger")}
    path = client.fetch()
    (path.parent / "model-Q4_K_M-00001-of-00002.gguf").write_bytes(gguf("first", 0, 2))
    forget_listings(client)
    assert client.fetch(HF_HUB_OFFLINE=1) == path


@pytest.mark.parametrize("host", ["hub", "storage"])
def test_an_outage_is_sat_out_for_as_long_as_the_server_asks(hub, client, host):
    hub.failures[host] = [(503, {"Retry-After": 1}), (429, {"RateLimit": '"api";r=0;t=1'})]
    hub.failures[host] += [(502, {})] * 2
    assert client.fetch().read_bytes() == hub.files[FILE]
    first, second, third, *_ = (request.time for request in hub.seen if request.host == host)
    assert second - first >= 1 and third - second >= 1


def test_a_pause_of_an_hour_is_named_and_not_waited_for(hub, client):
    hub.failures["hub"] = [(429, {"Retry-After": 3600})]
    assert "HTTP 429, and the hub asks for a pause of 3600 s" in client.refusal()


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", "c" * 40])
def test_a_revision_can_be_pinned(hub, client, gguf, revision):
    hub.branch = "none" if revision == hub.commit else revision
    assert "check the name and the revision" in client.refusal()
    pinned = client.fetch(REPO, "--revision", revision)
    hub.branch, hub.commit, hub.files[FILE] = "main", "d" * 40, gguf("newer")
    assert client.fetch().parent.name == hub.commit
    assert client.fetch(TESSERA_REVISION=revision) == pinned
    assert client.fetch(REPO, "--offline", "--revision", revision) == pinned
    assert "not found" in client.refusal(REPO, "--revision", "e" * 40)


def test_another_branch_does_not_stand_in_for_main(hub, client):
    hub.branch = "experiment"
    client.fetch(REPO, "--revision", "experiment")
    assert "not in the cache" in client.refusal(REPO, "--offline")
    assert "is not a branch" in client.refusal(REPO, "--revision", "../../outside")


def test_a_draft_model_is_never_downloaded(hub, client, gguf):
    hub.files = {f"dspark-model-{quant}.gguf": gguf("draft") for quant in ("MXFP4", "Q4_K_M")}
    hub.files |= {f"a-long-model-name-{quant}.gguf": gguf(quant) for quant in ("MXFP4", "Q8_0")}
    assert client.fetch().name == "a-long-model-name-Q8_0.gguf"
    assert client.fetch(f"{REPO}:MXFP4").name == "a-long-model-name-MXFP4.gguf"
    assert client.fetch(REPO, "--hf-file", "a-long-model-name-MXFP4.gguf").match("*MXFP4.gguf")
    assert "dspark" not in client.refusal(f"{REPO}:Q4_K_M")


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "falcon"}, '"falcon" is not supported'),
        ({"llama.attention.head_count_kv": 3}, "head_count_kv"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"tokenizer.ggml.model": "rwkv"}, "rwkv"),
    ],
)
def test_a_gguf_is_refused_by_its_header(hub, client, gguf, changes, cause, ranges):
    hub.ranges = ranges
    hub.files[FILE] = gguf("long " * 100_000, changes=changes) + bytes(4 << 20)
    assert cause in client.refusal()
    assert not hub.downloads()
    assert max(request.end or 0 for request in hub.seen) < 2 << 20


def test_a_type_in_the_last_shard_is_refused_before_the_first_is_downloaded(hub, client, gguf):
    last = gguf("last", 1, 2)
    f16, q8_k = struct.pack("<I", 1), struct.pack("<I", 15)
    last, found = re.subn(rb"(?s)(\.weight\x02\0\0\0.{16})" + f16, rb"\1" + q8_k, last, count=1)
    assert found
    hub.files = {"m-00001-of-00002.gguf": gguf("first", 0, 2), "m-00002-of-00002.gguf": last}
    assert "Q8_K" in client.refusal()
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "falcon"}, '"falcon" is not supported'),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_a_folder_is_refused_by_its_config(hub, client, sharded_folder, changes, cause):
    config = json.loads(sharded_folder["config.json"]) | changes
    hub.files = {**sharded_folder, "config.json": json.dumps(config).encode()}
    assert cause in client.refusal()
    assert not hub.downloads()


@pytest.mark.parametrize(
    "preset", ["tiny-qwen3moe", "tiny-qwen35", "tiny-qwen4exp", "tiny-gemma4", "tiny-deepseek4"]
)
def test_the_header_of_each_family_passes(hub, client, preset, tmp_path):
    synth.write_gguf(synth.build_model(preset), 1, tmp_path / FILE)
    hub.files[FILE] = (tmp_path / FILE).read_bytes()
    assert client.fetch().read_bytes() == hub.files[FILE]


@pytest.mark.parametrize("variable", ["LLAMA_CACHE", "HUGGINGFACE_HUB_CACHE"])
def test_the_caches_of_other_programs_are_found(hub, client, variable):
    other = client.home / "other"
    path = client.fetch(HF_HUB_CACHE=other)
    assert client.fetch(**{variable: other}) == path
    assert len(hub.downloads()) == 1


def test_llama_cache_takes_new_models_and_does_not_hide_the_standard_one(hub, client, gguf):
    hub.files["model-Q8_0.gguf"] = gguf("larger")
    path, other = client.fetch(), client.home / "other"
    assert client.fetch(LLAMA_CACHE=other) == path
    assert client.fetch(f"{REPO}:Q8_0", LLAMA_CACHE=other).is_relative_to(other)


def test_a_new_commit_reuses_blobs_and_leaves_older_models_usable(hub, client, gguf):
    hub.files["model-Q8_0.gguf"] = gguf("larger")
    older = client.fetch(f"{REPO}:Q8_0")
    client.fetch()
    hub.commit = "d" * 40
    newer = client.fetch()
    assert newer.parent.name == hub.commit
    assert len(hub.downloads()) == 2
    assert client.fetch(HF_HUB_OFFLINE=1) == newer
    assert client.fetch(f"{REPO}:Q8_0", HF_HUB_OFFLINE=1) == older


@pytest.mark.parametrize("field", ["relative", "absolute", "index", "commit", "checksum"])
def test_names_from_the_server_stay_inside_the_cache(hub, client, gguf, sharded_folder, field):
    if field == "relative":
        hub.files = {f"../../../../{FILE}": gguf("t")}
    elif field == "absolute":
        hub.files = {str(client.home / FILE): gguf("t")}
    elif field == "index":
        outside = f"../../../../{LAST_SHARD}"
        index = sharded_folder[INDEX].replace(LAST_SHARD.encode(), outside.encode())
        hub.files = {**sharded_folder, INDEX: index, outside: sharded_folder[LAST_SHARD]}
    elif field == "commit":
        hub.commit = "../../../outside"
    else:
        hub.checksum = lambda *_: "../../../" + "a" * 55
    client.refusal()
    written = (path for path in client.home.rglob("*") if not path.is_dir())
    assert all(path.is_relative_to(client.cache) for path in written)
    assert not hub.downloads()


def test_other_failures_name_their_cause(hub, client):
    for name in ("model", "a/b/c", "../model", "owner/mo del", "https://huggingface.co/a/b"):
        assert "OWNER/NAME" in client.refusal(name)
    assert "not found" in client.refusal("owner/other")
    hub.checksum = lambda *_: "*" * 64
    assert "gated" in client.refusal()
    hub.files = {"README.md": b"#"}
    assert "no GGUF or safetensors" in client.refusal()
    hub.status = 200
    assert "did not answer as a model hub" in client.refusal()
