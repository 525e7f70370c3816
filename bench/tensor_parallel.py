"""What splitting Qwen3.8-27B costs on one card, and an estimate of what a second card would gain.

    python -m bench.tensor_parallel build/tessera

The estimate adds two times for a token: that of one rank's shard alone, and that of the
collectives. The latter is what a tensor split adds to a model with the same hidden size, layers and
vocabulary, but almost no other weights. The sums go through the host's memory.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.synth import presets, write_gguf

WHOLE = presets.QWEN38_27B
SHARD = replace(WHOLE, vocab=124160, ffn=8704, heads=12, kv_heads=2, key_heads=8, value_heads=24)
THIN = replace(WHOLE, ffn=512, heads=2, kv_heads=2, key_heads=4, value_heads=4)


def rates(program: str, model: Path, *flags: str) -> tuple[float, float]:
    """Tokens a second, in prefill and in decode."""
    tests = ["-p", "4096", "-n", "64", "-r", "3", "--json"]
    output = subprocess.check_output([program, "bench", "-m", str(model), *tests, *flags])
    prefill, decode = (test["avg_ts"] for test in json.loads(output))
    print(f"{model.stem:6} {' '.join(flags):60} {prefill:8.0f} {decode:7.1f}", flush=True)
    return prefill, decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of tessera")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--scratch", default="/dev/shm", help="where models are generated")
    args = parser.parse_args()
    alone = ["--device", args.device]
    pair = ["--device", f"{args.device},{args.device}", "--no-peer-copy"]
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        whole, shard, thin = (Path(folder, f"{name}.gguf") for name in ("whole", "shard", "thin"))
        for path, shape in (whole, WHOLE), (shard, SHARD), (thin, THIN):
            write_gguf(presets.describe(path.stem, shape, presets.Q4_K_M), 1, path)
        one = rates(args.program, whole, *alone)
        for mode in "layer", "tensor":
            split = rates(args.program, whole, *pair, "-sm", mode)
            print(f"by {mode}: prefill {split[0] / one[0]:.1%}, decode {split[1] / one[1]:.1%}")
        own = 1 / rates(args.program, shard, *alone)[1]
        unsplit = 1 / rates(args.program, thin, *alone)[1]
        collectives = 1 / rates(args.program, thin, *pair, "-sm", "tensor")[1] - unsplit
    print(
        f"a token takes {1e3 * own:.2f} ms in a shard, and {1e3 * collectives:.2f} in collectives"
    )
    print(f"estimated gain on two cards: {1 / one[1] / (own + collectives):.2f}")


if __name__ == "__main__":
    main()
