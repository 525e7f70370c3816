"""Flash-Next reads its host table from the model's file for as long as it serves."""

import json
import shutil

import numpy as np
from logprobs import decode

from bench.serving import request
from bench.synth import build_model, write_gguf

TEXT = [(5 * i) % 200 + 10 for i in range(20)]


def test_replacing_the_file_is_harmless_and_overwriting_it_is_an_error(
    target, tmp_path, start_server
):
    model, moved, other = (tmp_path / f"{name}.gguf" for name in ("model", "moved", "other"))
    for seed, path in enumerate((model, other), 1):
        write_gguf(build_model("tiny-qwen4exp"), seed, path)
    server = start_server(model, *target.flags, "-c", 256, "-np", 1)
    before = decode(server, TEXT, 4)

    model.rename(moved)
    shutil.copyfile(other, model)
    assert np.array_equal(decode(server, TEXT, 4).table, before.table)

    shutil.copyfile(other, moved)
    status, body = request(server.port, "/v1/completions", {"prompt": TEXT}, 300)
    assert status >= 500 and "error" in json.loads(body)
    assert "model.gguf: the file was modified while in use" in server.log.read_text()
