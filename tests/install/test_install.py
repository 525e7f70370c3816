"""An installed or unpacked tessera serves, and reads nothing from where it was built."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from bench.serving import free_port, request, serving


def output(*command):
    return subprocess.check_output(command, text=True)


def install(build, folder):
    output("cmake", "--install", build, "--prefix", folder / "prefix")
    return folder / "prefix"


def unpack(build, folder):
    output("cpack", "--config", build / "CPackConfig.cmake", "-B", folder / "package")
    (archive,) = folder.glob("package/tessera-*.tar.gz")
    output("tar", "-xf", archive, "-C", folder)
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.mark.parametrize("way", [install, unpack])
def test_it_serves_from_wherever_it_is_moved(tessera, synth_model, tmp_path, monkeypatch, way):
    if not (tessera.parent / "CPackConfig.cmake").exists():
        pytest.skip("needs the program's build folder")
    prefix = way(tessera.parent, tmp_path).rename(tmp_path / "moved here")
    program = prefix / "bin/tessera"
    monkeypatch.chdir(tmp_path)

    version = output(program, "--version")
    assert re.fullmatch(r"tessera \d+\.\d+\.\d+ \(back ends: cpu(, cuda|, hip)?\)\n", version)
    if "hip" not in version:  # That uses ROCm, wherever it is.
        libraries = re.findall(r"=> (.+) \(0x", output("ldd", program))
        foreign = [path for path in libraries if not Path(path).is_relative_to(prefix)]
        assert foreign
        assert [path for path in foreign if not re.match("(/usr)?/lib", path)] == []

    if (prefix / "lib/tessera").exists():
        notices = [path.read_text() for path in prefix.glob("share/doc/tessera/licenses/*/COPYING")]
        assert any("Daniel Stenberg" in notice for notice in notices)  # libcurl's

    port = free_port()
    command = f"{shlex.quote(str(program))} serve -m {{model}} --port {{port}} --device cpu"
    with serving(command, synth_model("tiny-qwen3"), port, tmp_path / "log", 300):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        status, reply = request(port, "/v1/chat/completions", body | {"ignore_eos": True}, 300)
    assert status == 200
    assert json.loads(reply)["usage"]["completion_tokens"] == 4
