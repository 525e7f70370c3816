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


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu_by_default():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_DEVICE", "cpu")
        yield
