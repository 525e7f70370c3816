"""The command line: its flags, its subcommands and how it fails."""

import json
import math
import os
import re
import subprocess
import urllib.error
import urllib.request

import numpy as np
import pytest

CPU = ("--device", "cpu")
TEXT = "The naïve cat sat on the mat, and the dog did not.\nIt rained all day.\n" * 12


@pytest.fixture
def model(synth_model):
    return synth_model("tiny-llama")


@pytest.fixture
def run(tessera):
    def call(*words, **variables):
        command, env = [tessera, *map(str, words)], os.environ | variables
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)

    return call


def output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_fails(result, words):
    """With one line that holds `words`, and not by a signal."""
    assert result.returncode > 0 and result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("tessera: ") and words in line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-hf", "owner/name"], "either -m PATH or -hf REPO"),
        (["-tz", "4"], "no option -tz"),
        (["--nonsense"], "--nonsense"),
        (["-c", "lots"], "--ctx-size"),
        (["-np", "-3"], "--parallel"),
        (["--port", "70000"], "--port"),
        (["-ctk", "q5_1"], "q5_1"),
        (["--quantize", "q4_k"], "q4_k"),
        (["-ngl", "some"], "a number, all or auto"),
        (["-ts", "3,1"], "the only device is cpu"),
        (["-ts", "3,lots"], "shares such as 3,1"),
        (["-tp", "9"], "--tensor-parallel-size"),
        (["-sm", "expert"], "needs a model with experts"),
        (["--device", "cpu,cpu,cpu", "-ts", "1,1"], "a share for each device"),
        (["--device", "cpu,"], "lacks a name"),
        (["--api-key", ""], "API key must not be empty"),
        (["--api-key-file", ""], "needs a path"),
        (["--api-key-file", "/dev/null"], "a pipe or a device"),
        (["--api-key", "--no-webui"], "needs a value before --no-webui"),
        (["--api-key", "-cb"], "needs a value before -cb"),
        (["--api-key=", "--port=0"], "API key must not be empty"),
        (["--alias", "--jinja"], "needs a value before --jinja"),
        (["-ub", "100000"], "--ubatch-size"),
        (["--rope-scaling", "longrope"], "--rope-scaling"),
        (["--rope-scale", "0.25"], "a number from 1 to 1024"),
        (["--temp", "0,6"], "a number from 0 to 2"),
        (["--top-p", "nan"], "a number from 0 to 1"),
        (["-n", "-3"], "--n-predict"),
        (["--reasoning", "maybe"], "--reasoning"),
        (["--reasoning-format", "tags"], "--reasoning-format"),
        (["--chat-template-kwargs", "{enable_thinking:false}"], "in the shell's quotes"),
        (["--cors-origins", "chat.test"], "is not an origin"),
        (["--chat-template-file", "absent.jinja"], "absent.jinja"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--kernels", "warp"], "'warp'"),
        (["-c", str(2**30)], "does not fit"),
        (["-m", "absent.gguf"], "absent.gguf"),
        (["-m", __file__], "GGUF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_serve_fails_in_one_line(run, model, flags, words):
    assert_fails(run("serve", "-m", model, "--port", 0, *CPU, *flags), words)


def test_subcommand_and_model_are_required(run):
    assert_fails(run(), "name a subcommand")
    assert_fails(run("serv"), "name a subcommand")
    assert_fails(run("inspect"), "-m PATH")


def test_a_models_flag_wins_over_the_other_variable(run, model):
    assert "llama" in output(run("inspect", "-m", model, TESSERA_HF_REPO="owner/name"))
    assert_fails(run("inspect", "-hf", "no owner", TESSERA_MODEL=str(model)), "no owner")
    both = {"TESSERA_MODEL": str(model), "TESSERA_HF_REPO": "owner/name"}
    assert_fails(run("inspect", **both), "TESSERA_MODEL or TESSERA_HF_REPO")


def test_a_path_may_start_with_a_tilde_that_no_shell_saw(run, model):
    path, home = f"~/{model.name}", str(model.parent)
    assert "llama" in output(run("inspect", f"--model={path}", HOME=home))
    assert "llama" in output(run("inspect", TESSERA_MODEL=path, HOME=home))


def test_results_that_cannot_be_written_are_a_failure(tessera, model):
    with open("/dev/full", "w") as full:
        command = [tessera, "inspect", "-m", model]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and "standard output" in result.stderr


def test_busy_port_fails_in_one_line(run, model, start_server):
    port = start_server(model, *CPU).port
    assert_fails(run("serve", "-m", model, "--port", port, *CPU), f"{port}: Address already in use")


def test_build_for_a_gpu_does_not_fall_back_to_the_cpu(run, model, targets):
    if targets[0].device != "cpu" or "back ends: cpu)" in output(run("--version")):
        pytest.skip("needs a build for a GPU on a machine without one")
    assert_fails(run("serve", "-m", model, "--port", 0), "--device cpu")


def test_llama_servers_command_line_carries_over(model, start_server):
    flags = "-c 320 -np 3 -ub 64 -t -1 -dev none -fa on --jinja --kv-unified --metrics -ctk f16"
    flags += " -ngl 99 -ngl -1 --n-gpu-layers all -b 2048 -cb --no-mmap --no-webui"
    flags += " --temp 0.6 --top-k 20 --top-p 0.95 --min-p 0 --presence-penalty 1.5 -s -1 -n 32768"
    flags += " --reasoning-format deepseek --no-context-shift --mlock --no-warmup --no-mmproj"
    flags += " --gpu-layers 99 --temperature=0.6 -fa ON"
    server = start_server(model, *flags.split(), "-ctv=f16", "-a", "pet")
    (entry,) = json.loads(server.get("/v1/models"))["data"]
    assert (entry["id"], entry["max_model_len"]) == ("pet", 320)
    assert "\ntessera_slots 3\n" in server.get("/metrics")


@pytest.mark.parametrize("name", ["tiny-qwen3", "tiny-qwen3moe", "tiny-qwen35", "tiny-qwen4exp"])
def test_yarn_lengthens_a_qwen_models_context(run, synth_model, name):
    def context(*flags):
        return json.loads(output(run("inspect", "-m", synth_model(name), "--json", *flags)))[
            "context"
        ]

    assert context("--rope-scaling", "YaRN", "--rope-scale", 4) == 4 * context()


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-gemma4", "tiny-deepseek4"])
def test_models_with_their_own_scaling_refuse_yarn(run, synth_model, name):
    flags = ("--rope-scaling", "yarn", "--rope-scale", 4)
    assert_fails(run("inspect", "-m", synth_model(name), *flags), "in its own way")


def test_variables_stand_in_for_flags_and_flags_win(model, start_server, monkeypatch):
    variables = {"MODEL": model, "DEVICE": "cpu", "ALIAS": "lost", "API_KEY": "one, two"}
    for name, value in variables.items():
        monkeypatch.setenv(f"TESSERA_{name}", str(value))
    server = start_server(None, "--alias", "won", "-fa")

    def models(key):
        request = urllib.request.Request(f"{server.url}/v1/models", None, {"Authorization": key})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)["data"]

    assert models("Bearer one")[0]["id"] == models("bearer two")[0]["id"] == "won"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        models("Bearer oneone")
    assert "two" not in server.log.read_text()


def test_variables_may_come_from_a_file_saved_on_windows(model, start_server, monkeypatch):
    variables = {"MODEL": model, "DEVICE": "cpu", "ALIAS": "pet ", "NO_WEBUI": "true", "HOST": ""}
    for name, value in variables.items():
        monkeypatch.setenv(f"TESSERA_{name}", f"{value}\r")
    assert json.loads(start_server(None).get("/v1/models"))["data"][0]["id"] == "pet"


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_keys_may_come_from_a_file(run, model, start_server, tmp_path, newline):
    path = tmp_path / "keys.txt"
    path.write_text("# team\none \n\n  # old\n two", "utf-8-sig", newline=newline)
    url = start_server(model, *CPU, "--api-key-file", path, "--api-key", "three").url

    def status(key):
        request = urllib.request.Request(f"{url}/v1/models", None, {"x-api-key": key})
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
        except urllib.error.HTTPError as error:
            return error.code

    assert [status(key) for key in ("one", "two", "three")] == [200] * 3
    assert [status(key) for key in ("", "# team", "# old")] == [401] * 3
    path.write_text("# nobody yet\n")
    assert_fails(run("serve", "-m", model, *CPU, "--api-key-file", path), "there is no key")


def test_what_a_template_lacks_is_pointed_out_at_start(model, start_server, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(
        "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
        "{% if tools is defined and tools is shiny %}{{ tools | polish | tojson }}{% endif %}"
    )
    log = start_server(model, *CPU, "--chat-template-file", path).log.read_text()
    assert re.findall("uses (.*), which", log) == ["the filter 'polish'", "the test 'shiny'"]


def test_a_blank_key_is_not_taken_for_none(run, model):
    assert_fails(run("serve", "-m", model, *CPU, TESSERA_API_KEY=" \r"), "must not be empty")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--api-key one, secret", "may be a key"),
        ("--api_kye=secret", "--api-key?"),
        ("--apikey secret", "--apikey"),
        ("--api-key -secret --nonsense", "--nonsense"),
    ],
)
def test_a_mistyped_key_is_not_shown(run, model, flags, words):
    result = run("serve", "-m", model, *CPU, *flags.split())
    assert_fails(result, words)
    assert "secret" not in result.stderr


def test_bad_variable_is_not_ignored(run, model):
    result = run("serve", "-m", model, "--port", 0, *CPU, TESSERA_CACHE_TYPE_K="q3_k")
    assert_fails(result, "TESSERA_CACHE_TYPE_K")


def test_help_names_each_flags_variable(run):
    for command in ("serve", "bench", "bench-ops", "perplexity", "inspect", "devices"):
        shown = output(run(command, "--help"))
        flags = set(re.findall(r"--([a-z-]+)", shown)) - {"help"}
        assert flags and all(f"TESSERA_{f.upper().replace('-', '_')}" in shown for f in flags)


def test_bench_measures_every_combination(run, model, target):
    lists = "-p 70 -n 0,5 -d 0,100 -ub 32,64 -np 1,3 -r 2 -o json"
    rows = json.loads(output(run("bench", "-m", model, *target.flags, *lists.split())))
    names = ["pp70", "tg5", "tg5 x3", "pp70 @ d100", "tg5 @ d100", "tg5 x3 @ d100"]
    assert [(row["n_ubatch"], row["test"]) for row in rows] == [
        (step, name) for step in (32, 64) for name in names
    ]
    for row in rows:
        assert row["kernels"] == target.kernels and len(row["samples_ts"]) == 2
        assert row["avg_ts"] == pytest.approx(sum(row["samples_ts"]) / 2)


@pytest.mark.parametrize("preset", ["tiny-gemma4", "tiny-deepseek4"])
def test_bench_returns_to_a_depth_past_the_window(run, synth_model, preset, targets):
    model = synth_model(preset)
    assert json.loads(output(run("inspect", "-m", model, "--json")))["window_bytes_per_slot"] > 0
    flags = "-p 200 -n 70 -d 0,333 -ub 128 -np 2 -r 2 -o json"
    rows = json.loads(output(run("bench", "-m", model, *targets[0].flags, *flags.split())))
    assert [row["n_depth"] for row in rows] == [0, 0, 333, 333]


def test_bench_breakdown_counts_the_ops_of_one_run(run, model, target):
    layers = json.loads(output(run("inspect", "-m", model, "--json")))["layers"]
    flags = "-p 0 -n 6 -d 20 -r 3 --breakdown"
    words = ["bench", "-m", model, *target.flags, *flags.split()]
    (row,) = json.loads(output(run(*words, "--json")))
    calls = {op["op"]: op["calls"] for op in row["breakdown"]}
    assert (calls["rope, attention"], calls["sample"]) == (6 * layers, 6)
    assert all(op["seconds"] >= 0 for op in row["breakdown"])
    assert re.search(r"\| tg6 @ d20 .*±.*\| rope, attention ", output(run(*words)), re.DOTALL)


def test_bench_refuses_a_test_beyond_the_context(run, model):
    assert_fails(run("bench", "-m", model, *CPU, "-d", 10**7), "the model's context")


def test_bench_ops_sets_each_kernel_against_the_ceiling(run, targets):
    if targets[0].device == "cpu":
        pytest.skip("needs a GPU to be quick")
    shown = output(run("bench-ops", "--tokens", 1, "-ctk", "q8_0"))
    bytes_peak, flops_peak = map(float, re.search(r"(\d+) GB/s, (\d+) TFLOP/s", shown).groups())
    rows = re.findall(r"^\| (\w+).*\| +([\d.]+) \| +(\d+) \| +(\d+)% \|$", shown, re.MULTILINE)
    gemms = {"qkv", "out", "gate", "down", "8", "experts"}
    attention = {
        "attention",
        "selected",
        "select",
        "pool",
        "compressors",
        "rotate",
        "indexer",
        "all",
    }
    layers = {"delta", "gated", "n", "hyper"}
    sampling = {"greedy", "temperature", "top_p", "top_k", "the"}
    assert {row[0] for row in rows} == gemms | attention | layers | sampling
    for _, flops, rate, share in rows:  # Against whichever ceiling is nearer, after rounding.
        nearer = max(float(flops) / flops_peak, float(rate) / bytes_peak)
        assert float(share) == pytest.approx(100 * nearer, abs=1)


def test_quantised_file_is_not_quantised_again(run, synth_model):
    result = run("bench", "-m", synth_model("tiny-quants"), *CPU, "--quantize", "q4_0")
    assert_fails(result, "already quantised")


def estimate(result):
    return float(re.search(r"Final estimate: PPL = (\S+)", output(result))[1])


def test_perplexity_scores_the_second_half_of_each_chunk(run, model, start_server, tmp_path):
    file = tmp_path / "text.txt"
    file.write_text(TEXT)
    server = start_server(model, *CPU)
    tokens = server.post("/tokenize", {"content": TEXT, "add_special": True})["tokens"]
    bos = server.post("/tokenize", {"content": "", "add_special": True})["tokens"]
    scores = []
    for start in (0, 100, 200):
        prompt = bos + tokens[start + len(bos) : start + 100]
        body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
        reply = server.post("/v1/completions", body)
        scores += reply["choices"][0]["logprobs"]["token_logprobs"][51:]
    result = run("perplexity", "-m", model, *CPU, "-f", file, "-c", 100, "--chunks", 3, "-ub", 32)
    assert estimate(result) == pytest.approx(math.exp(-sum(scores) / len(scores)), rel=2e-3)


def test_perplexity_reads_a_file_saved_on_windows_or_says_why_not(run, model, tmp_path):
    def score(content):
        file = tmp_path / "text.txt"
        file.write_bytes(content)
        return run("perplexity", "-m", model, *CPU, "-f", file, "-c", 64)

    windows = TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    assert estimate(score(windows)) == estimate(score(TEXT.encode()))
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        assert_fails(score(TEXT.encode(encoding)), "line 1 is not UTF-8")
    assert_fails(score(b""), "do not fill one chunk")


def read_logprobs(path):
    data = path.read_bytes()
    length, vocab, chunks = np.frombuffer(data, "<i4", 3, 8)
    row = [("step", "<f4", (1,)), ("least", "<f4", (1,)), ("codes", "<u2", (vocab + vocab % 2,))]
    rows = np.frombuffer(data, row, offset=20 + 4 * length * chunks)
    assert len(rows) == chunks * (length - 1 - length // 2)
    return rows["least"] + rows["step"] * rows["codes"][:, :vocab].astype(float)


@pytest.fixture
def save_logits(run, model, tmp_path):
    def save(name, *flags):
        text, path = tmp_path / "text.txt", tmp_path / name
        text.write_text(TEXT)
        words = ("-f", text, "-c", 64, "--chunks", 3, "--kl-divergence-base", path)
        output(run("perplexity", "-m", model, *flags, *words))
        return path

    return save


def test_kl_divergence_is_taken_over_the_whole_vocabulary(run, model, target, save_logits):
    base = save_logits("base", *CPU, "--kernels", "scalar")
    flags = (*target.flags, "-ctk", "q8_0", "-ctv", "q8_0", "-ub", 20)
    p, q = read_logprobs(base), read_logprobs(save_logits("other", *flags))
    assert np.exp(p).sum(axis=1) == pytest.approx(1, abs=1e-3)
    words = ("--kl-divergence", "--kl-divergence-base", base)
    shown = output(run("perplexity", "-m", model, *flags, *words))
    expected = (np.exp(p) * (p - q) ** 2).sum(
        axis=1
    ).mean() / 2  # Less hurt by the files' rounding.
    assert float(re.search(r"Mean KLD: (\S+)", shown)[1]) == pytest.approx(expected, rel=0.2)


def test_kl_divergence_refuses_a_file_that_it_cannot_use(run, model, save_logits):
    base = save_logits("base", *CPU)
    whole = base.read_bytes()
    for content, words in [
        (b"", "not a file of logits"),
        (whole[:15], "cut short"),
        (whole[:-1], "cut short"),
        (whole[:8] + bytes(4) + whole[12:], "damaged"),
        (whole[:12] + b"\7\0\0\0" + whole[16:], "vocabulary has 7 tokens"),
        (whole[:24] + b"\xff" * 4 + whole[28:], "outside the vocabulary"),
    ]:
        base.write_bytes(content)
        flags = ("--kl-divergence", "--kl-divergence-base", base)
        assert_fails(run("perplexity", "-m", model, *CPU, *flags), words)
    assert_fails(run("perplexity", "-m", model, *CPU, "--kl-divergence"), "--kl-divergence-base")
    assert_fails(run("perplexity", "-m", model, *CPU), "--file")


def test_inspect_accounts_for_every_tensor(run, synth_model):
    model = synth_model("tiny-quants")
    report = json.loads(output(run("inspect", "-m", model, "--json", "--tensors")))
    assert sum(share["tensors"] for share in report["types"].values()) == len(report["tensors"])
    assert sum(math.prod(tensor["shape"]) for tensor in report["tensors"]) == report["parameters"]
    shown = output(run("inspect", "-m", model))
    assert all(name in shown for name in [report["family"], *report["types"]])


def test_a_report_times_each_device_against_its_ceiling(run):
    devices = json.loads(output(run("devices", "--json")))
    tables = output(run("devices", "--report")).split("Ceilings: ")[1:]
    assert len(tables) == len(devices)
    for table in tables:
        assert re.search(r"^\| qkv.* \d+% \|$", table, re.MULTILINE)
        assert "failed" not in table


def test_devices_end_with_the_cpu(run):
    devices = json.loads(output(run("devices", "--json")))
    assert devices[-1]["name"] == "cpu" and "scalar" in devices[-1]["kernels"]
    shown = output(run("devices"))
    assert all(f"{device['name']}: {device['description']}" in shown for device in devices)
