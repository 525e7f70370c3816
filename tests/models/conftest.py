"""The fixtures of the model tests. To use the options, name this folder: pytest tests/models ..."""

from pathlib import Path

import pytest
from cut_smollm2 import cut_smollm2
from logprobs import score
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


@pytest.fixture(params=[True, False], ids=["with-choices", "without-choices"])
def chooses(request):
    """Whether the model's choices of experts and keys depend on its activations. If they do not,
    there is no near tie to tip, and no token has an excuse."""
    return request.param


@pytest.fixture(scope="session")
def print_drafts(tessera):
    path = tessera.parent / "tests" / "print_drafts"
    assert path.is_file(), "build the target print_drafts, as `make test` does"
    return path


@pytest.fixture(scope="session")
def scalar_scores():
    """What the scalar kernels have computed so far, as they are slow."""
    return {}


@pytest.fixture
def reference(start_server, scalar_scores):
    """reference(model, device, tokens) is the Scores of that device's scalar kernels."""

    def compute(model, device, tokens):
        key = (model, device, *tokens)
        if key not in scalar_scores:
            flags = ("--device", device, "--kernels", "scalar", "-c", len(tokens) + 64, "-np", 1)
            scalar_scores[key] = score(start_server(model, *flags), tokens)
        return scalar_scores[key]

    return compute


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
