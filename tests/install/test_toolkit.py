"""Which back end and compiler the scripts choose, on machines whose programs are mocks."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Machine:
    def __init__(self, folder):
        self.folder = folder
        for name in (".deps", "bin"):
            (folder / name).mkdir()
        for name in ("scripts", "cmake"):
            shutil.copytree(ROOT / name, folder / name)
        for copy in (folder, folder / ".deps"):
            shutil.copy(ROOT / "environment.yml", copy)
        for name in ("bash", "cmp", "dirname", "grep", "mkdir", "realpath", "sed", "sort", "touch"):
            (folder / "bin" / name).symlink_to(shutil.which(name))
        page = re.search(r"nbclassic=[\d.]+", (ROOT / "scripts/setup.sh").read_text())[0]
        self.mock("bin/cat", f"echo {page}")  # The page's libraries are there.
        self.mock("bin/ninja", "")
        self.mock("bin/c++", "echo 13")
        self.mock("bin/cmake", 'echo "3.30 CUDACXX=$CUDACXX $*"')
        self.mock("bin/micromamba", "")

    def mock(self, name, script):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)

    def add_cards(self, *capabilities, cuda="12.4"):
        cards = "; ".join(f"echo {capability}" for capability in capabilities)
        banner = f"| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: {cuda}   |"
        self.mock("bin/nvidia-smi", f'if [ $# = 0 ]; then echo "{banner}"; else {cards}; fi')

    def add_nvcc(self, folder, version):
        self.mock(f"{folder}/nvcc", f"echo 'Cuda compilation tools, release {version}, V1'")

    def run(self, *command, **variables):
        paths = {"PATH": str(self.folder / "bin"), "CUDA_PATH": "toolkit", "BUILD": "build"}
        return subprocess.check_output(
            command, cwd=self.folder, env=paths | variables, text=True, stderr=subprocess.STDOUT
        )


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(("cuda", "toolkit"), [("12.2", "12.9"), ("13.1", "13.0")])
@pytest.mark.parametrize("old_toolkit", [False, True])
def test_a_driver_gets_an_nvcc_whose_code_it_runs(machine, cuda, toolkit, old_toolkit):
    machine.add_cards("6.1", "8.6", cuda=cuda)
    if old_toolkit:
        machine.add_nvcc("bin", "12.0")
    installed = machine.run("scripts/setup.sh", "build")
    assert f"into .tools/cuda: cuda-version={toolkit} " in installed

    machine.add_nvcc(".tools/cuda/bin", "12.9")
    assert machine.run("scripts/setup.sh", "build") == ""
    configured = machine.run("scripts/build.sh")
    assert f"CUDACXX={machine.folder}/.tools/cuda/bin/nvcc " in configured
    assert "-DTESSERA_BACKEND=cuda" in configured


@pytest.mark.parametrize("folder", ["bin", "toolkit/bin"])
def test_the_machines_own_toolkit_is_used(machine, folder):
    machine.add_cards("12.0")
    machine.add_nvcc(folder, "13.0")
    assert machine.run("scripts/setup.sh", "build") == ""
    assert f"{folder}/nvcc " in machine.run("scripts/build.sh")


def test_nothing_is_installed_for_the_cpu(machine):
    assert machine.run("scripts/setup.sh", "build") == ""
    machine.add_cards("8.9")
    assert machine.run("scripts/setup.sh", "build", BACKEND="cpu") == ""


def test_a_card_that_is_too_old_is_named_and_passed_over(machine):
    machine.add_cards("7.5")
    assert machine.run("scripts/setup.sh", "build") == ""
    configured = machine.run("scripts/build.sh")
    assert "RTX 30" in configured
    assert "-DTESSERA_BACKEND=cuda" not in configured
