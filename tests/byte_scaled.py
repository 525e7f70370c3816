"""Reads the formats that the gguf package lacks, and MXFP4, from their descriptions."""

import numpy as np

# GGUF's id, the bits of a code, and the scales in a block of 32 weights.
ROCM_TYPES = {
    "ROCmFP2": (107, 2, 2),
    "ROCmFP3": (104, 3, 2),
    "ROCmFP4": (100, 4, 2),
    "FP4_FAST": (101, 4, 1),
}


def _signed(*magnitudes):
    return np.array([*magnitudes, *(-m for m in magnitudes)])


def _nibbles(data):
    return np.hstack([data & 15, data >> 4])


def _stream(data, bits):
    digits = np.unpackbits(data, axis=1, bitorder="little").reshape(len(data), -1, bits)
    return digits @ (1 << np.arange(bits))


def _e4m3(data):
    exponent, fraction = (data >> 3).astype(int), (data & 7) / 8
    value = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    return np.where(data < 0x7F, value, 0)


def decode(name, blocks):
    """From [blocks, bytes] to [blocks, weights] f32."""
    if name == "Q2_0":
        return (_stream(blocks[:, 2:], 2) - 1).astype("<f4") * blocks[:, :2].copy().view("<f2")
    if name == "MXFP4":
        levels = _signed(0, 1, 2, 3, 4, 6, 8, 12)[_nibbles(blocks[:, 1:])]
        return (levels * 2.0 ** (blocks[:, :1].astype(int) - 128)).astype("<f4")
    _, bits, scales = ROCM_TYPES[name]
    data = blocks[:, :-scales]
    if bits == 2:
        levels = _stream(data, 2) - 1
    elif bits == 3:
        levels = _signed(0, 1, 2, 4)[_stream(data, 3)]
    else:
        levels = _signed(0, 1, 2, 3, 4, 6, 8, 10)[_nibbles(data)]
    return (levels * np.repeat(_e4m3(blocks[:, -scales:]) / 2, 32 // scales, axis=1)).astype("<f4")
