"""Random matrices as the quantisers of safetensors store them, with zero mean.

As in formats.py, nothing is quantised: the codes are random, and the scales give the deviation.
Shapes here are safetensors', with the row length last.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from . import formats as f
from .formats import Format
from .model import Tensor
from .rng import Stream

GROUP = 128  # Of integer codes, and the side of an FP8 block.

_E4M3 = np.array([(c if c < 8 else (8 + c % 8) << (c // 8 - 1)) / 512 for c in range(127)])
_FP8_STD = 112.0  # So a block's largest weight is near E4M3's 448.
_FP4_RMS = math.sqrt(sum(x * x for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)) / 8)
_NVFP4_SCALE = 224.0
_SYMMETRIC_RMS = math.sqrt(17.5)  # Of -7 to 7, with 0 twice.
_ASYMMETRIC_RMS = math.sqrt(22.5)  # Of 0 to 15, less one of 6 to 9.


@dataclass(frozen=True)
class Part:
    """A tensor of a safetensors file. Its `tensor` has GGUF's order of axes."""

    dtype: str
    tensor: Tensor


@dataclass(frozen=True)
class Packing:
    """`parts(rows, cols, std)` stores one matrix; their names follow the matrix's."""

    config: dict[str, Any]
    parts: Callable[[int, int, float], list[Part]]


def _nearest_e4m3(values: np.ndarray) -> np.ndarray:
    magnitudes = np.searchsorted((_E4M3[:-1] + _E4M3[1:]) / 2, np.abs(values))
    return (magnitudes + 128 * (values < 0)).astype(np.uint8)


def _around(stream: Stream, count: int, typical: float) -> np.ndarray:
    return stream.uniform(0.74, 1.24, count) * typical


def _bf16_scales(stream: Stream, count: int, typical: float) -> np.ndarray:
    return (_around(stream, count, typical).astype("<f4").view("<u4") >> 16).astype("<u2")


def _words(levels: tuple[int, ...], stream: Stream, count: int, _: float) -> np.ndarray:
    """Of eight nibbles, each drawn from `levels`."""
    nibbles = np.resize(np.array(levels, np.uint8), 16)
    return (nibbles[:, None] << 4 | nibbles).ravel()[stream.octets(count, 4)].view("<u4").ravel()


def _e8m0_scales(stream: Stream, count: int, std: float) -> np.ndarray:
    return np.resize(f.MXFP4.random(stream, 4099, std)[:, 0], count)


def _kind(name: str, size: int, random: f.BlockMaker) -> Format:
    return Format(name, -1, 1, size, random)


_FP8_CODES = _kind("FP8 codes", 1, lambda s, count, _: _nearest_e4m3(s.bell(_FP8_STD, count)))
_FP4_CODES = _kind("FP4 codes", 1, lambda s, count, _: s.octets(count))
_CODES = _kind("codes", 4, partial(_words, tuple(range(16))))
_CENTRED_CODES = _kind("centred codes", 4, partial(_words, (8, *range(1, 16))))
_ZEROS = _kind("zero points", 4, partial(_words, (6, 7, 8, 9)))
_EIGHTS_LESS_ONE = _kind("GPTQ's zero points", 4, partial(_words, (7,)))
_F16_SCALES = _kind("F16 scales", 2, lambda *args: _around(*args).astype("<f2"))
_BF16_SCALES = _kind("BF16 scales", 2, _bf16_scales)
_E8M0_SCALES = _kind("E8M0 scales", 1, _e8m0_scales)
_E4M3_SCALES = _kind(
    "E4M3 scales", 1, lambda s, count, std: np.resize(_nearest_e4m3(_around(s, 4099, std)), count)
)


def _random(name: str, dtype: str, shape: tuple[int, int], kind: Format, std: float = 0) -> Part:
    return Part(dtype, Tensor(name, shape[::-1], kind, float(std)))


def _fixed(name: str, kind: Format, values: np.ndarray) -> Part:
    return Part(kind.name, Tensor(name, values.shape[::-1], kind, values=lambda _: values.ravel()))


def _fp8(rows: int, cols: int, std: float) -> list[Part]:
    blocks = (rows // GROUP, cols // GROUP)
    return [
        _random("weight", "F8_E4M3", (rows, cols), _FP8_CODES),
        _random("weight_scale_inv", "BF16", blocks, _BF16_SCALES, std / _FP8_STD),
    ]


def _gptq(rows: int, cols: int, std: float) -> list[Part]:
    return [
        _random("qweight", "I32", (cols // 8, rows), _CENTRED_CODES),
        _random("qzeros", "I32", (cols // GROUP, rows // 8), _EIGHTS_LESS_ONE),
        _random("scales", "F16", (cols // GROUP, rows), _F16_SCALES, std / _SYMMETRIC_RMS),
        _fixed("g_idx", f.I32, np.arange(cols, dtype="<i4") // GROUP),
    ]


def _awq(rows: int, cols: int, std: float) -> list[Part]:
    return [
        _random("qweight", "I32", (cols, rows // 8), _CODES),
        _random("qzeros", "I32", (cols // GROUP, rows // 8), _ZEROS),
        _random("scales", "F16", (cols // GROUP, rows), _F16_SCALES, std / _ASYMMETRIC_RMS),
    ]


def _w4a16(rows: int, cols: int, std: float) -> list[Part]:
    return [
        _random("weight_packed", "I32", (rows, cols // 8), _CENTRED_CODES),
        _random("weight_scale", "BF16", (rows, cols // GROUP), _BF16_SCALES, std / _SYMMETRIC_RMS),
        _fixed("weight_shape", f.I64, np.array([rows, cols], "<i8")),
    ]


def _nvfp4(rows: int, cols: int, std: float) -> list[Part]:
    return [
        _random("weight", "U8", (rows, cols // 2), _FP4_CODES),
        _random("weight_scale", "F8_E4M3", (rows, cols // 16), _E4M3_SCALES, _NVFP4_SCALE),
        _fixed("weight_scale_2", f.F32, np.array(std / _FP4_RMS / _NVFP4_SCALE, "<f4")),
        _fixed("input_scale", f.F32, np.array(0.01, "<f4")),
    ]


def _mxfp4(rows: int, cols: int, std: float) -> list[Part]:
    return [
        _random("weight_packed", "U8", (rows, cols // 2), _FP4_CODES),
        _random("weight_scale", "U8", (rows, cols // 32), _E8M0_SCALES, std),
    ]


def _compressed(layout: str, kind: str, group: int) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": kind, "symmetric": True, "strategy": "group"}
    scheme = {"targets": ["Linear"], "weights": {**weights, "group_size": group}}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head"],
    }


_INT4 = {"bits": 4, "group_size": GROUP}
_BLOCKS = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}

FP8 = Packing({"quant_method": "fp8", **_BLOCKS}, _fp8)
GPTQ = Packing({"quant_method": "gptq", **_INT4, "sym": True, "desc_act": False}, _gptq)
AWQ = Packing({"quant_method": "awq", **_INT4, "zero_point": True, "version": "gemm"}, _awq)
W4A16 = Packing(_compressed("pack-quantized", "int", GROUP), _w4a16)
NVFP4 = Packing({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, _nvfp4)
MXFP4 = Packing(_compressed("mxfp4-pack-quantized", "float", 32), _mxfp4)


def pack(matrix: Tensor, stem: str, packing: Packing) -> list[Part]:
    """The tensors that stand for `matrix`, whose names start with `stem`."""
    cols, rows = matrix.shape
    if rows % GROUP or cols % GROUP:
        raise ValueError(f"{matrix.name}: its sides are no multiples of {GROUP}")
    return [
        Part(part.dtype, replace(part.tensor, name=f"{stem}.{part.tensor.name}"))
        for part in packing.parts(rows, cols, matrix.std)
    ]
