"""The option and the fixtures that all Python tests share. They need only pytest and numpy.

A test that takes `target` runs once for each device and kernel set of this machine. One that takes
`gpu_target` leaves out the CPU, and is skipped if nothing remains. One that takes `device_pair`
runs with each value of --device that splits a model here.
"""

import contextlib
import functools
import itertools
import json
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from bench.serving import HOST, free_port, request, serving
from bench.synth import build_model, write_gguf

ROOT = Path(__file__).resolve().parent.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 300  # Seconds after which a wait counts as a hang.


@dataclass(frozen=True)
class Target:
    device: str
    kernels: str

    @property
    def flags(self):
        return ("--device", self.device, "--kernels", self.kernels)

    def __str__(self):
        return f"{self.device}-{self.kernels}"


@dataclass(frozen=True)
class RunningServer:
    port: int
    log: Path

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def get(self, path):
        """The text of a reply, which must be a 200."""
        return self._fetch(path, None).decode()

    def post(self, path, body):
        """The JSON of a reply, which must be a 200."""
        return json.loads(self._fetch(path, body))

    def _fetch(self, path, body):
        status, data = request(self.port, path, body, PATIENCE)
        assert status == 200, data
        return data


def pytest_addoption(parser):
    parser.addoption(
        "--tessera",
        type=Path,
        default=ROOT / "build" / "tessera",
        metavar="PATH",
        help="the program to test (default: build/tessera)",
    )


def program(config):
    path = config.getoption("--tessera").resolve()
    if not path.is_file():
        pytest.exit(f"{path} does not exist: run `make build`, or pass --tessera", returncode=4)
    return path


@functools.cache
def list_targets(path):
    devices = json.loads(subprocess.check_output([path, "devices", "--json"], timeout=PATIENCE))
    return [Target(device["name"], kernels) for device in devices for kernels in device["kernels"]]


def list_pairs(path):
    gpus = sorted({target.device for target in list_targets(path)} - {"cpu"})
    if not gpus:
        return ["cpu,cpu", pytest.param("no-gpu", marks=pytest.mark.skip(reason="needs a GPU"))]
    return ["cpu,cpu", *(f"{gpus[0]},{second}" for second in [*gpus, "cpu"])]


def pytest_generate_tests(metafunc):
    if "device_pair" in metafunc.fixturenames:
        metafunc.parametrize("device_pair", list_pairs(program(metafunc.config)))
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", list_targets(program(metafunc.config)), ids=str)
    if "gpu_target" in metafunc.fixturenames:
        gpus = [t for t in list_targets(program(metafunc.config)) if t.device != "cpu"]
        absent = pytest.param("no-gpu", marks=pytest.mark.skip(reason="needs a GPU"))
        metafunc.parametrize("gpu_target", gpus or [absent], ids=str)


@pytest.fixture(scope="session")
def tessera(pytestconfig):
    """The path of the program under test."""
    return program(pytestconfig)


@pytest.fixture(scope="session")
def targets(tessera):
    """Every Target of this machine, best first."""
    return list_targets(tessera)


@pytest.fixture(scope="session")
def synth_model(tmp_path_factory):
    """synth_model(preset, layers=None, seed=1) is the path of a GGUF file, written once."""
    folder = tmp_path_factory.mktemp("models")

    def make(preset, layers=None, seed=1):
        path = folder / f"{preset}-{layers or 'all'}-{seed}.gguf"
        if not path.exists():
            write_gguf(build_model(preset, layers), seed, path)
        return path

    yield make
    for path in folder.glob("*.gguf"):  # pytest keeps its folders, and these can be gigabytes.
        path.unlink()


@pytest.fixture(scope="session")
def refusal(tessera):
    """refusal(*words) is what a command that must fail says."""

    def run(*words):
        result = subprocess.run(
            [tessera, *map(str, words)], capture_output=True, text=True, timeout=60
        )
        assert result.returncode == 1, result.stderr
        return result.stderr

    return run


@pytest.fixture(scope="session")
def from_hub(tessera):
    """from_hub(name) is a trained model's folder. Without the hub, the test is skipped."""

    def fetch(name):
        command = [tessera, "inspect", "-hf", name, "--json"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0 and any(s in result.stderr for s in ("cannot reach", "OFFLINE")):
            pytest.skip(f"needs {name}: {result.stderr.strip()}")
        assert result.returncode == 0, result.stderr
        return Path(json.loads(result.stdout)["path"])

    return fetch


@pytest.fixture(scope="session")
def smollm2_folder(from_hub):
    return from_hub(SMOLLM2)


@pytest.fixture
def start_server(tessera, tmp_path):
    """start_server(model, *flags) is a healthy RunningServer, which ends with the test.

    `model` is for -m; with None, the flags must name one.
    """
    serial = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(model, *flags):
            server = RunningServer(free_port(), tmp_path / f"server-{next(serial)}.log")
            words = [
                tessera,
                "serve",
                "--port",
                "{port}",
                *(["-m", model] if model else []),
                *flags,
            ]
            command = shlex.join(map(str, words))
            # pytest shows this output if the test fails.
            stack.callback(lambda: print(server.log.read_text(errors="replace")))
            stack.enter_context(serving(command, model, server.port, server.log, PATIENCE))
            return server

        yield start
