import json
import subprocess

import pytest
from retrieval_models import read_golden, write_converted, write_folder


@pytest.fixture
def tiny(tmp_path):
    """tiny(name) is the path of a model's folder, or with gguf=True of its conversion."""

    def make(name, gguf=False):
        if gguf:
            return write_converted(read_golden(name), tmp_path / f"{name}.gguf")
        return write_folder(read_golden(name), tmp_path / name)

    return make


@pytest.fixture
def refusal(tessera):
    """refusal(*words) is what a command that must fail says."""

    def run(*words):
        result = subprocess.run([tessera, *words], capture_output=True, text=True, timeout=60)
        assert result.returncode == 1, result.stderr
        return result.stderr

    return run


@pytest.fixture
def from_hub(tessera):
    """from_hub(name) is a trained model's folder. Without the hub, the test is skipped."""

    def fetch(name):
        command = [tessera, "inspect", "-hf", name, "--json"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0 and any(s in result.stderr for s in ("cannot reach", "OFFLINE")):
            pytest.skip(f"needs {name}: {result.stderr.strip()}")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["path"]

    return fetch
