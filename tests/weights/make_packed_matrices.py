"""Has each quantiser pack one small matrix, and records some rows as the quantiser reads them back.

usage: python tests/weights/make_packed_matrices.py
       (needs torch, transformers, compressed-tensors, autoawq, auto-round, nvidia-modelopt, gguf)
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

DATA = Path(__file__).parent / "data"
ROWS, COLS, GROUP = 32, 256, 128
RECORDED = [1, 30]

# The matrix's tensors, the weights that they stand for, and quantization_config.
Packed = tuple[dict[str, Any], Any, dict[str, Any]]


def linear(weight: Any) -> Any:
    module = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=weight.dtype)
    module.weight.data = weight.clone()
    return module


def round_to_nearest(weight: Any, bits: int, symmetric: bool) -> tuple[Any, Any, Any]:
    """Scales and zero points, both [rows, groups], and the rounded weights."""
    groups, top = weight.unflatten(1, (-1, GROUP)), 2**bits - 1
    high = groups.abs().amax(2) if symmetric else groups.amax(2)
    low = -high if symmetric else groups.amin(2)
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, (top + 1) // 2) if symmetric else (-low / scales).round()
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return scales, zeros, ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def gptq(weight: Any, bits: int, symmetric: bool, v2: bool = False, order: bool = False) -> Packed:
    """AutoRound's exporter, which writes GPTQ's tensors."""
    name = "auto_round_extension.torch.qlinear_torch" + ("" if v2 else "_zp")
    rows, cols = weight.shape
    scales, zeros, rounded = round_to_nearest(weight, bits, symmetric)
    layer = importlib.import_module(name).QuantLinear(bits, GROUP, cols, rows, False)
    layer.device = "cpu"
    layer.pack(linear(rounded), scales, zeros, device="cpu")
    tensors = {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales")}
    tensors["g_idx"] = torch.arange(cols, dtype=torch.int32) // GROUP
    if order:  # Whole words change places, as the exporter cannot reorder columns.
        words = torch.randperm(len(layer.qweight))
        columns = torch.arange(cols).view(len(words), -1)[words].flatten()
        tensors |= {"qweight": layer.qweight[words], "g_idx": tensors["g_idx"][columns]}
        rounded = rounded[:, columns]
    version = "gptq_v2" if v2 else "gptq"
    return tensors, rounded, {"quant_method": "gptq", "checkpoint_format": version}


def awq(weight: Any) -> Packed:
    gemm = importlib.import_module("awq.modules.linear.gemm")
    scales, zeros, rounded = round_to_nearest(weight, 4, symmetric=False)
    layer = gemm.WQLinear_GEMM.from_linear(
        linear(rounded), 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    return layer.state_dict(), rounded, {"quant_method": "awq", "version": "gemm"}


def compressed(weight: Any, preset: str) -> Packed:
    library = importlib.import_module("compressed_tensors.quantization")
    helpers = importlib.import_module("compressed_tensors.quantization.utils")
    compressors = importlib.import_module("compressed_tensors.compressors.base")
    module, scheme = linear(weight), library.preset_name_to_scheme(preset, ["Linear"])
    library.initialize_module_for_quantization(module, scheme)
    for parameter in module.parameters():
        if parameter is not module.weight:
            parameter.data.fill_(1)
    down, across = (*module.weight_scale.shape, 1)[:2]
    tiles = weight.view(down, -1, across, weight.shape[1] // across)
    factor = None
    if hasattr(module, "weight_global_scale"):
        factor = module.weight_global_scale.data = helpers.generate_gparam(
            weight.min(), weight.max()
        )
    found = helpers.calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights, factor
    )
    for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if (parameter := getattr(module, name, None)) is not None:
            parameter.data = values.to(parameter.dtype).view(parameter.shape)
    compressors.compress_module(module)
    tensors = {key: values.clone() for key, values in module.state_dict().items()}
    compressors.decompress_module(module)
    return tensors, module.weight.data.float(), {"quant_method": "compressed-tensors"}


def fp8_blocks(weight: Any, block: tuple[int, int], scale_format: str) -> Packed:
    fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
    settings = SimpleNamespace(weight_block_size=block, scale_fmt=scale_format)
    packed = fp8.Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(
        {"m.weight": weight}
    )
    tensors = {key.removeprefix("m."): values for key, values in packed.items()}
    scales = torch.kron(tensors["weight_scale_inv"].float(), torch.ones(block))
    config = {"quant_method": "fp8", "weight_block_size": block}
    return tensors, tensors["weight"].float() * scales, config


def modelopt_nvfp4(weight: Any) -> Packed:
    kind = importlib.import_module("modelopt.torch.quantization.qtensor").NVFP4QTensor
    packed, scales, factor = kind.quantize(weight, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    rounded = packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    return tensors, rounded, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


PACKERS: dict[str, Callable[[Any], Packed]] = {
    "gptq-4": partial(gptq, bits=4, symmetric=True),
    "gptq-8": partial(gptq, bits=8, symmetric=True),
    "gptq-2-asymmetric": partial(gptq, bits=2, symmetric=False),
    "gptq-v2-asymmetric": partial(gptq, bits=4, symmetric=False, v2=True),
    "gptq-reordered": partial(gptq, bits=4, symmetric=False, order=True),
    "awq": awq,
    "w4a16": partial(compressed, preset="W4A16"),
    "w4a16-asymmetric": partial(compressed, preset="W4A16_ASYM"),
    "w8a8": partial(compressed, preset="W8A8"),
    "fp8-tensor": partial(compressed, preset="FP8"),
    "fp8-channel": partial(compressed, preset="FP8_DYNAMIC"),
    "fp8-block": partial(fp8_blocks, block=(16, 128), scale_format="float"),
    "fp8-block-e8m0": partial(fp8_blocks, block=(16, 64), scale_format="ue8m0"),
    "mxfp4": partial(compressed, preset="MXFP4A16"),
    "nvfp4": partial(compressed, preset="NVFP4"),
    "nvfp4-modelopt": modelopt_nvfp4,
}


def write_folder(name: str, weight: Any) -> None:
    tensors, rounded, settings = PACKERS[name](weight)
    named = {f"m.{key}": values.contiguous() for key, values in tensors.items()}
    (DATA / name).mkdir(parents=True, exist_ok=True)
    save_file(named | {"expected": rounded[RECORDED].float()}, DATA / name / "model.safetensors")
    (DATA / name / "config.json").write_text(json.dumps({"quantization_config": settings}) + "\n")


def write_gguf(weight: np.ndarray) -> None:
    """The gguf package reads NVFP4 but does not write it, so those blocks are random."""
    gguf = importlib.import_module("gguf")
    types, writer = gguf.GGMLQuantizationType, gguf.GGUFWriter(DATA / "types.gguf", "none")

    def add(name: str, kind: Any, blocks: np.ndarray, expected: np.ndarray) -> None:
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
        writer.add_tensor(f"{name}.expected", expected.reshape(-1, expected.shape[-1]))

    for kind in types.TQ1_0, types.TQ2_0:
        blocks = gguf.quantize(weight[:2], kind)
        add(kind.name, kind, blocks, gguf.dequantize(blocks, kind))
    signs = weight[:2, :128] > 0
    scales = np.array([[0.5], [0.03125]], "<f2")
    blocks = np.hstack([scales.view("u1"), np.packbits(signs, axis=1, bitorder="little")])
    add("Q1_0", types.Q1_0, blocks, np.where(signs, scales, -scales).astype("f4"))

    random, factors = np.random.RandomState(1), np.array([2**-12, 2**-10], "f4")
    for name, count in ("NVFP4", 4), ("narrow", 1):  # Two experts of one row.
        blocks = random.randint(256, size=(2, count, 36)).astype("u1")
        blocks[..., :4] = random.randint(0x60, 0x7F, size=(2, count, 4))
        blocks = blocks.reshape(2, 1, -1)
        add(
            name, types.NVFP4, blocks, gguf.dequantize(blocks, types.NVFP4) * factors[:, None, None]
        )
        writer.add_tensor(f"{name}.scale", factors)
        writer.add_tensor(f"{name}.input_scale", factors)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    torch.manual_seed(1)
    matrix = 0.02 * torch.randn(ROWS, COLS)
    for packer in PACKERS:
        write_folder(packer, matrix)
    write_gguf(matrix.numpy())
