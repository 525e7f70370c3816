#!/usr/bin/env python3
"""Write a random-weight GGUF model: full-size for benchmarks, tiny for correctness checks.

The file is a function of the preset, the seed and the layer count alone.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

if not __package__:  # Run as a plain script.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.synth import DRAFTERS, PRESETS, add_vision, build_model, mtp_head_of, write_gguf


def list_presets() -> None:
    for name in PRESETS | DRAFTERS:
        model = build_model(name)
        weights = sum(tensor.weights for tensor in model.tensors)
        size = sum(tensor.size for tensor in model.tensors)
        print(
            f"{name:26} {model.arch:16} {model.layers:3} layers "
            f"{weights / 1e6:10.1f} M weights {size / 1e6:9.1f} MB"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", metavar="PRESET", choices=[*PRESETS, *DRAFTERS])
    parser.add_argument("out", nargs="?", metavar="OUT.gguf", type=Path)
    parser.add_argument("--seed", type=int, default=1, metavar="N", help="default: 1")
    parser.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers")
    parser.add_argument("--mtp", action="store_true", help="write only the MTP head, for -md")
    parser.add_argument("--mmproj", type=Path, metavar="FILE", help="also write a vision projector")
    parser.add_argument("--list", action="store_true", help="list the presets and exit")
    args = parser.parse_args()
    if args.list:
        list_presets()
        return 0
    if args.out is None:
        parser.error("PRESET and OUT.gguf are required")

    start = time.monotonic()
    try:
        model = build_model(args.preset, args.layers)
        if args.mmproj:
            write_gguf(add_vision(model), args.seed, args.mmproj)
        size = write_gguf(mtp_head_of(model) if args.mtp else model, args.seed, args.out)
    except (OSError, ValueError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    print(f"{args.out}: {size / 1e6:.1f} MB in {time.monotonic() - start:.1f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
