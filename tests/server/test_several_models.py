"""--models-dir, --models-preset, --models-max and --sleep-idle-seconds."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.conftest import ROUTES, Puppet, asking, eventually

COMPLETIONS = ROUTES[0]
PROMPT = [3 + index % 200 for index in range(700)]


@pytest.fixture
def serve(start_server):
    def start(*flags, device="cpu"):
        return Puppet(start_server(None, "--device", device, "-t", 1, *flags), None)

    return start


def states(server):
    return {m["id"]: m["status"]["value"] for m in server.http.get("/models").json()["data"]}


def complete(server, model, status=200, **fields):
    body = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    return server.post(COMPLETIONS, status, **body | {"model": model} | fields)


def test_a_folder_is_listed_and_its_models_load_when_they_are_named(serve, models_dir):
    (models_dir / "mmproj-F16.gguf").touch()
    (models_dir / "notes.txt").touch()
    (models_dir / "parts").mkdir()
    for part in ("big-00001-of-00002", "big-00002-of-00002", "parts/p-00001-of-00002"):
        (models_dir / f"{part}.gguf").touch()
    server = serve("--models-dir", models_dir)
    assert states(server) == dict.fromkeys(["big", "llama", "parts", "qwen"], "unloaded")
    for path in ROUTES:
        assert server.post(path, **asking(path, "a", model="qwen"))["model"] == "qwen"
        error = server.post(path, 404, **asking(path, "a", model="gpt"))["error"]
        assert error["message"].endswith("The models are: big, llama, parts, qwen.")
    assert "llama" in server.post(COMPLETIONS, 400, prompt="a")["error"]["message"]
    assert server.http.get("/props").json()["role"] == "router"
    assert server.http.get("/props?model=llama").json()["model_alias"] == "llama"
    assert server.http.get("/v1/models/qwen").json()["status"]["value"] == "loaded"
    assert "tessera_generated_tokens_total" in server.http.get("/metrics?model=qwen").text


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-gemma4"])
def test_a_swap_changes_no_reply_and_keeps_the_prompt_cache(
    serve, models_dir, synth_model, targets, preset
):
    (models_dir / "other.gguf").symlink_to(synth_model(preset))
    server = serve("--models-dir", models_dir, "--models-max", 1, device=targets[0].device)
    first = {name: complete(server, name) for name in ("llama", "other")}
    for name, other in [("llama", "other"), ("other", "llama")] * 2:
        reply = complete(server, name)
        assert reply["choices"] == first[name]["choices"]
        assert states(server)[other] in ("sleeping", "unloaded")
        if "is unloaded" not in server.log.read_text():
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 512
    assert targets[0].device.startswith("hip") or states(server)["llama"] == "sleeping"


def test_requests_for_two_models_in_one_place_all_end(serve, models_dir):
    server = serve("--models-dir", models_dir, "--models-max", 1)

    def ask(index):
        name = ("llama", "qwen")[index % 2]
        return name, str(complete(server, name, prompt=[5, 6], max_tokens=40)["choices"])

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(ask, range(36)))) == 2


def test_a_model_that_cannot_load_harms_no_other(serve, models_dir, tmp_path):
    (models_dir / "torn.gguf").write_bytes((models_dir / "llama.gguf").read_bytes()[:50_000])
    presets = tmp_path / "models.ini"
    presets.write_text("[qwen]\ntmp = 1\n[empty]\n")
    server = serve("--models-dir", models_dir, "--models-preset", presets, "--models-max", 1)
    complete(server, "llama")
    for name in ("torn", "qwen", "empty"):
        error = complete(server, name, 500)["error"]
        assert error["code"] == "model_load_failed" and str(tmp_path) not in error["message"]
        assert server.http.get(f"/models/{name}").json()["status"]["failed"]
    assert states(server)["llama"] == "loaded"
    assert server.http.get("/health").status_code == 200
    eventually(lambda: "line 2: there is no option --tmp" in server.log.read_text())


def test_flags_come_before_a_section_and_that_before_the_shared_one(serve, models_dir, tmp_path):
    presets = tmp_path / "models.ini"
    text = f"""version = 1
        [*]
        c = 1024 ; for all
        top-k = 3
        temp = 0.1
        [llama]
        LLAMA_ARG_CTX_SIZE = 512
        alias = small
        load-on-startup = true
        # Another with the same file.
        [team/chat]
        model = "{models_dir}/llama.gguf"
        top_k = 5
        """
    presets.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    server = serve("--models-dir", models_dir, "--models-preset", presets, "--temp", 0.5)
    eventually(lambda: states(server)["llama"] == "loaded")

    def settings(name):
        props = server.http.get("/props", params={"model": name}).json()
        own = props["default_generation_settings"]
        return own["n_ctx"], own["params"]["top_k"], own["params"]["temperature"]

    assert settings("small") == (512, 3, 0.5)
    assert settings("team/chat") == (1024, 5, 0.5)
    assert server.http.get("/v1/models/team/chat").json()["id"] == "team/chat"

    presets.write_text(text.replace("team/chat", "renamed"))
    server.http.get("/models?reload=1").raise_for_status()
    assert states(server) == {"llama": "loaded", "qwen": "unloaded", "renamed": "unloaded"}
    presets.write_text("[broken")
    assert server.http.get("/models?reload=1").status_code == 500
    assert len(states(server)) == 3


def test_without_autoload_a_model_is_loaded_and_unloaded_by_hand(serve, models_dir):
    server = serve("--models-dir", models_dir, "--no-models-autoload")
    assert complete(server, "llama", 400)["error"]["code"] == "model_not_loaded"
    assert server.post("/models/load", model="llama") == {"success": True}
    body = asking(COMPLETIONS, "a", model="llama", max_tokens=300, stream=True)
    with server.http.stream("POST", COMPLETIONS, json=body) as stream:
        server.post("/models/unload", model="llama")
        assert b'"finish_reason":"length"' in stream.read()
    eventually(lambda: states(server)["llama"] == "unloaded")


def test_an_idle_model_sleeps_until_the_next_request(start_puppet):
    puppet = start_puppet("--sleep-idle-seconds", 1)
    first = complete(puppet, "any")
    eventually(lambda: puppet.http.get("/props").json()["is_sleeping"])
    for path in ("/health", "/v1/models", "/metrics", "/slots"):
        puppet.http.get(path).raise_for_status()
    assert puppet.http.get("/status").json()["state"] == "sleeping"
    again = complete(puppet, "any")
    assert again["choices"] == first["choices"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 640


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("[a]\nmodel", [], "line 2 is neither"),
        ("[a]\napi-key = secret", [], "--api-key is for the whole server"),
        ("c = 512", [], "name no model"),
        ("[a]", ["-m", "a.gguf"], "-m and -hf serve one model"),
        ("[a]", ["--models-dir", "/no/such/folder"], "No such file"),
    ],
)
def test_a_list_that_cannot_be_used_stops_the_start(tessera, tmp_path, text, flags, message):
    (tmp_path / "models.ini").write_text(text)
    words = [tessera, "--port", "0", "--models-preset", tmp_path / "models.ini", *flags]
    result = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert result.returncode != 0 and message in result.stderr and "secret" not in result.stderr
