"""Who may use the server: which pages, under which names, and with which keys."""

import os
import subprocess

import pytest

from tests.server.conftest import ROUTES, asking

KEY_VARIABLES = [
    "TESSERA_API_KEY",
    "TESSERA_API_KEY_FILE",
    "LLAMA_API_KEY",
    "LLAMA_ARG_API_KEY_FILE",
    "VLLM_API_KEY",
]


def status(puppet, path="/v1/models", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return puppet.http.get(path, headers=named).status_code


def accepted(puppet, *keys):
    return [key for key in keys if status(puppet, x_api_key=key) == 200]


@pytest.fixture
def complaint(tessera, puppet_model):
    """complaint(*flags, **variables) is the one line with which the server refuses to start."""

    def run(*flags, **variables):
        command = [tessera, "serve", "-m", puppet_model.path, "--device", "cpu", "--port", "0"]
        result = subprocess.run(
            [*command, *flags],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode > 0
        (line,) = result.stderr.splitlines()
        return line

    return run


def test_another_site_cannot_generate(puppet):
    for path in ROUTES:
        for origin in ("https://site.example", "null", "http://127.0.0.1:1", "app://."):
            headers = {"Origin": origin, "Content-Type": "text/plain"}
            refusal = puppet.http.post(path, json=asking(path, "a"), headers=headers)
            assert refusal.status_code == 403
            assert "--cors-origins" in refusal.json()["error"]["message"]
            assert puppet.logged(refusal.headers["x-request-id"])["origin"] == f'"{origin}"'
    assert puppet.metrics()["tessera_steps_total"] == 0


def test_the_servers_own_page_works_through_tunnels_and_proxies(start_puppet):
    puppet = start_puppet("--api-key", "k")
    puppet.http.headers["x-api-key"] = "k"
    for origin, host in {
        puppet.url: f"127.0.0.1:{puppet.port}",
        "http://localhost:9000": "localhost:9000",
        "http://[::1]:9000": "[::1]:9000",
        "https://llm.example": "LLM.example",
        "https://gpu.example": "gpu.example:443",
    }.items():
        assert status(puppet, Origin=origin, Host=host) == 200
        assert status(puppet, Origin=origin + "1", Host=host) == 403
    # A proxy that rewrites Host, as nginx does by default.
    for site, wanted in {"same-origin": 200, "same-site": 403, "cross-site": 403}.items():
        assert status(puppet, Origin="https://llm.example", Sec_Fetch_Site=site) == wanted


def test_apps_and_extensions_can_be_listed(start_puppet):
    puppet = start_puppet("--cors-origins", "app://.,moz-extension://*,localhost")
    for origin in ("app://.", "moz-extension://5f0c", "tauri://localhost"):
        assert status(puppet, Origin=origin) == 200
    for origin in ("app://other", "chrome-extension://5f0c", "null"):
        assert status(puppet, Origin=origin) == 403
    assert status(start_puppet("--cors-origins", "*"), Origin="null") == 200


def test_a_keyless_server_refuses_a_public_name(puppet):
    for host in (
        "localhost:9000",
        "LOCALHOST.",
        "llm.localhost",
        "0.0.0.0:8080",
        "[::1]",
        "[::ffff:127.0.0.1]:80",
        "host.docker.internal:8080",
        "upstream",
    ):
        assert status(puppet, Host=host) == 200, host
    for host in ("site.example:80", "site.example.", "localhost.example", "127.0.0.1.example"):
        rebound = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
        for path in ("/", "/status", "/metrics", "/v1/models"):
            refusal = puppet.http.get(path, headers=rebound)
            assert refusal.status_code == 403
            assert "--allowed-hosts" in refusal.json()["error"]["message"]
        assert status(puppet, "/health", Host=host) == 200


def test_a_proxys_names_can_be_listed(start_puppet, complaint):
    puppet = start_puppet("--allowed-hosts", "https://LLM.example:8443/, *.tunnel.example")
    hosts = ["llm.example", "a.tunnel.example:80", "a.llm.example", "atunnel.example"]
    assert [status(puppet, Host=host) for host in hosts] == [200, 200, 403, 403]
    assert status(start_puppet("--allowed-hosts", "*"), Host="site.example") == 200
    assert "is not a host name" in complaint("--allowed-hosts", "a.example b.example")


def test_llama_servers_variables_add_to_the_flags(start_puppet, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text("filed\n")
    monkeypatch.setenv("LLAMA_API_KEY", 'one,"t,w""o"')
    monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", str(tmp_path / "keys"))
    keys = ["one", 't,w"o', "filed"]
    assert accepted(start_puppet(), *keys, "t", "") == keys
    assert accepted(start_puppet("--api-key", '"a,b"'), *keys, "a,b", "a") == [*keys, "a,b"]


def test_vllms_variable_is_one_key_that_the_flag_replaces(start_puppet, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a,b")
    assert accepted(start_puppet(), "a,b", "a", "b", "") == ["a,b"]
    assert accepted(start_puppet("--api-key", "k"), "a,b", "k") == ["k"]


@pytest.mark.parametrize("variable", KEY_VARIABLES)
@pytest.mark.parametrize("value", ["", " \r"], ids=ascii)
def test_an_empty_variable_stops_the_start(complaint, variable, value):
    assert variable in complaint(**{variable: value})


@pytest.mark.parametrize("value", [",", " , ", '""'])
def test_a_list_without_a_key_stops_the_start(complaint, value):
    assert "must not be empty" in complaint("--api-key", value)
    assert "must not be empty" in complaint("--api-key", "k", "--api-key", value)
    assert "must not be empty" in complaint(TESSERA_API_KEY=value)


def test_a_key_file_may_have_comments_and_final_commas(start_puppet, tmp_path):
    path = tmp_path / "keys"
    path.write_text('one  # Ann, Bo\ntwo,\nthree, # "old\n"f, #our"\t#Cy\nfi#ve\n,,\n')
    keys = ["one", "two", "three", "f, #our", "fi#ve"]
    assert accepted(start_puppet("--api-key-file", path), *keys, "Bo", "fi", "two,", "") == keys


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ann,secret", "comma"),
        ("secret, x", "comma"),
        ("secret ann", "blank"),
        ('"secret', "quote"),
    ],
)
def test_an_ambiguous_line_of_a_key_file_is_named(complaint, tmp_path, line, cause):
    path = tmp_path / "keys"
    path.write_text(f"one\n\n{line}\n", newline="\r\n")
    said = complaint("--api-key-file", path)
    assert "line 3" in said and cause in said and "secret" not in said
