"""SmolLM2 in its several forms. To use the options, name this folder: pytest tests/models ..."""

from pathlib import Path

import pytest
from cut_smollm2 import cut_smollm2
from model_io import convert_to_gguf


def pytest_addoption(parser):
    parser.addoption(
        "--smollm2-gguf",
        type=Path,
        metavar="PATH",
        help="an F16 GGUF of SmolLM2-135M-Instruct (default: convert the hub's safetensors)",
    )
    parser.addoption(
        "--smollm2-cut",
        type=Path,
        metavar="PATH",
        help="a folder from cut_smollm2.py (default: cut the hub's model)",
    )


@pytest.fixture(scope="session")
def smollm2_gguf(request, tmp_path_factory):
    if given := request.config.getoption("smollm2_gguf", None):
        yield given
        return
    path = tmp_path_factory.mktemp("smollm2") / "F16.gguf"
    yield convert_to_gguf(request.getfixturevalue("smollm2_folder"), path)
    path.unlink()


@pytest.fixture(scope="session")
def smollm2_cut(request, tmp_path_factory):
    return request.config.getoption("smollm2_cut", None) or cut_smollm2(
        request.getfixturevalue("smollm2_folder"), tmp_path_factory.mktemp("smollm2-cut")
    )
