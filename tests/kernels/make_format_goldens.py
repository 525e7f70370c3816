"""Writes data/formats.bin: random blocks of each type, and what the gguf package reads in them.
It lacks Q2_0 and the ROCmFP types, which tests/byte_scaled.py reads instead.
Also data/encoded.bin: weights, and the blocks that the package makes of them.

Each record is three little-endian u32 (type id, weights, bytes), the bytes, then the f32 weights.
"""

import struct
import sys
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from byte_scaled import ROCM_TYPES, decode

SMALL = ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"]
LARGE = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ2_XXS", "IQ3_S"]
CODEBOOKS = ["IQ3_XXS", "IQ2_XS", "IQ2_S", "IQ1_S", "IQ1_M"]


def as_record(type_id, blocks, values):
    header = struct.pack("<III", type_id, values.size, blocks.size)
    return header + blocks.tobytes() + values.astype("<f4").tobytes()


def random_blocks(kind, count, rng):
    blocks = rng.integers(0, 256, (count, GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind.name == "IQ2_XXS":  # Reach every entry of the codebooks.
        blocks[:, 2:].reshape(count, 8, 8)[:, :, :4] = np.arange(256).reshape(count, 8, 4)
    if kind.name == "IQ3_S":
        blocks[:, 2:66] = np.arange(512).reshape(count, 64) % 256
        blocks[count // 2 :, 66:74] = ~blocks[: count // 2, 66:74]
    if kind.name == "MXFP4":  # Subnormal scales.
        blocks[:2, 0] = (0, 1)
    return blocks


def record(name, rng):
    kind = GGMLQuantizationType[name]
    weights = 2048 if name in ("IQ2_XXS", "IQ3_S") else 512 if name in LARGE else 128
    while True:
        blocks = random_blocks(kind, weights // GGML_QUANT_SIZES[kind][0], rng)
        with np.errstate(all="ignore"):
            values = quants.dequantize(blocks, kind).astype("<f4")
        if np.isfinite(values).all():
            return as_record(kind, blocks, values)


def codebook_record(name, rng):
    """Random blocks, but for indices that count through the whole codebook."""
    kind = GGMLQuantizationType[name]
    entries, digits = getattr(quants, name).grid_shape
    index = rng.permutation(entries).reshape(-1, 256 // digits)
    count, low, high = len(index), index % 256, index >> 8
    blocks = rng.integers(0, 256, (count, GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    words = blocks.view("<u2")

    def packed(per_word, bits):
        return (high.reshape(count, -1, per_word) << (bits * np.arange(per_word))).sum(axis=2)

    words[:, -1 if name == "IQ1_M" else 0] &= 0xBFFF  # A finite d.
    if name == "IQ3_XXS":
        blocks[:, 2:66] = low
    elif name == "IQ2_XS":
        words[:, 1:33] = words[:, 1:33] & 0xFE00 | index
    elif name == "IQ2_S":
        blocks[:, 2:34], blocks[:, 66:74] = low, packed(4, 2)
    elif name == "IQ1_S":
        blocks[:, 2:34], words[:, 17:] = low, words[:, 17:] & 0xF000 | packed(4, 3)
    else:
        blocks[:, :32], blocks[:, 32:48] = low, blocks[:, 32:48] & 0x88 | packed(2, 4)
    return as_record(kind, blocks, quants.dequantize(blocks, kind))


def q2_0_record(rng):
    blocks = rng.integers(0, 256, (4, 18), dtype=np.uint8)
    blocks[:, 1] &= 0xBF
    return as_record(42, blocks, decode("Q2_0", blocks))


def rocm_record(name, rng):
    type_id, bits, scales = ROCM_TYPES[name]
    blocks = rng.integers(0, 256, (130 // scales, 4 * bits + scales), dtype=np.uint8)
    blocks[:, -scales:] = np.array([*range(129), 255]).reshape(-1, scales)  # 127 on mean zero.
    return as_record(type_id, blocks, decode(name, blocks))


def encoded_record(name, rng):
    kind = GGMLQuantizationType[name]
    groups = rng.normal(size=(32, 32)) * np.logspace(-9, 4, 32)[:, None]
    groups[0] = 0
    steps = np.arange(32) - 15.5  # Ties, and the values just short of them.
    groups[1] = [127, *steps[1:]]
    groups[2] = [127, *np.nextafter(steps[1:].astype("<f4"), np.float32(0))]
    groups[3] = [-8, *np.clip(steps[1:-1], -7.5, 7.5), 8]
    groups[4] = -groups[3]
    values = groups.astype("<f4")
    return as_record(kind, quants.quantize(values, kind), values)


if __name__ == "__main__":
    generator = np.random.default_rng(1)
    records = [record(name, generator) for name in SMALL + LARGE]
    records += [rocm_record(name, np.random.default_rng(2)) for name in ROCM_TYPES]
    records += [codebook_record(name, np.random.default_rng(3)) for name in CODEBOOKS]
    records.append(q2_0_record(np.random.default_rng(4)))
    folder = Path(__file__).parent / "data"
    (folder / "formats.bin").write_bytes(b"".join(records))
    records = [encoded_record(name, generator) for name in ("Q8_0", "Q4_0")]
    (folder / "encoded.bin").write_bytes(b"".join(records))
