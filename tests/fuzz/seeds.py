"""Each fuzzer's first inputs, mostly from the other tests' data, and its dictionary."""

import ast
import gzip
import io
import json
import math
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from tests.text.schemas import SCHEMAS

ROOT = Path(__file__).resolve().parents[2]
Seeds = Iterator[Any]  # Bytes, a string, or a value to be written as JSON.


def golden(name: str) -> Any:
    return json.loads((ROOT / f"tests/text/goldens/{name}.json").read_bytes())


def counted(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def gguf() -> Seeds:
    keys = [
        counted("general.alignment") + struct.pack("<II", 4, 32),
        counted("split.count") + struct.pack("<IH", 2, 1),
        counted("name") + struct.pack("<I", 8) + counted("tiny"),
        counted("words") + struct.pack("<IIQ", 9, 8, 2) + counted("a") + counted(""),
        counted("nested") + struct.pack("<IIQIQf", 9, 9, 1, 6, 1, 0.25),
    ]
    for type_id, row in (0, 8), (8, 32), (12, 256), (34, 256), (35, 256), (40, 64), (41, 128):
        header = b"GGUF" + struct.pack("<IQQ", 3, 2, len(keys)) + b"".join(keys)
        header += counted("norm") + struct.pack("<IQIQ", 1, 8, 0, 0)
        header += counted("matrix") + struct.pack("<IQQIQ", 2, row, 2, type_id, 32)
        yield header + bytes(400)


def safetensors() -> Seeds:
    header = {
        "__metadata__": {"format": "pt"},
        "norm": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]},
        "matrix": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [16, 32]},
        "ids": {"dtype": "I64", "shape": [], "data_offsets": [32, 40]},
    }
    yield from (header, counted(json.dumps(header)) + bytes(40), {"weight_map": {"norm": "shard"}})
    gptq_rest: dict[str, Any] = {"qzeros": ("I32", 1, 1), "scales": ("F16", 1, 8)}
    formats: list[dict[str, Any]] = [
        {"qweight": ("I32", 4, 8)} | gptq_rest,
        {"qweight": ("I32", 1, 8), "g_idx": ("I32", 8)} | gptq_rest,
        {"qweight": ("I32", 32, 1)} | gptq_rest,
        {"weight": ("I8", 2, 32), "weight_scale": ("F16", 2, 1)},
        {"weight": ("F8_E4M3", 2, 32), "weight_scale_inv": ("F32", 1, 1)},
        {"weight": ("U8", 2, 32), "weight_scale": ("F8_E4M3", 2, 4), "weight_scale_2": ("F32",)},
        {"weight_packed": ("U8", 2, 16), "weight_scale": ("U8", 2, 1)},
    ]
    for tensors in formats:
        quantised, end = {}, 0
        for name, (dtype, *shape) in tensors.items():
            start, end = end, end + math.prod(shape) * {"I32": 4, "F32": 4, "F16": 2}.get(dtype, 1)
            quantised[f"m.{name}"] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        yield quantised
    yield {
        "down_proj_blocks": {"dtype": "U8", "shape": [1, 2, 1, 16], "data_offsets": [0, 32]},
        "down_proj_scales": {"dtype": "U8", "shape": [1, 2, 1], "data_offsets": [32, 34]},
    }


def image() -> Seeds:
    exif = Image.Exif()
    exif[0x112] = 6
    yield exif.tobytes()
    picture = Image.linear_gradient("L").resize((9, 17))
    for kind, modes in {"PNG": "P RGBA", "JPEG": "RGB CMYK", "WEBP": "RGBA", "GIF": "P"}.items():
        for mode in modes.split():
            for progressive in False, True:
                file = io.BytesIO()
                picture.convert(mode).save(file, kind, exif=exif, progressive=progressive)
                yield file.getvalue()


def block_file() -> Seeds:
    yield from (f"{'0f' * 32}-{end}" for end in ("0.page", "64.window", "17.state"))
    yield b"tesseraK" + struct.pack("<II32xqQ16x", 1, 0, 0, 5) + b"block"


def tokenizer() -> Seeds:
    tokens = ["<unk>", "<s>", "</s>", "t", "h", "e", "th", "the", "Ġ", "▁", "<0x0A>", "\n"]
    merges = ["t h", "th e"]
    for style in golden("tokenizers"):
        yield from (case["text"] for case in style["cases"])
        file = style["tokenizer"]  # Cut down to a few tokens.
        file["model"] |= {"vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges}
        added = file["added_tokens"][:2] + file["added_tokens"][-4:]
        file["added_tokens"] = [t | {"id": len(tokens) + i} for i, t in enumerate(added)]
        yield file | {"bos_token": "<s>", "eos_token_id": [2], "added_tokens_decoder": {}}
        metadata = {
            "model": style["gguf"] if style["gguf"] in ("llama", "gemma4") else "gpt2",
            "pre": style["gguf"],
            "tokens": tokens,
            "token_type": [2, 3, 4] + [1] * (len(tokens) - 3),
            "scores": [-i for i in range(len(tokens))],
            "merges": merges,
            "eos_token_id": 2,
        }
        yield {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    for name in "bert-mean", "xlmr-rank":
        yield encoder_golden(name)["files"]["tokenizer.json"]
        yield encoder_golden(name)["gguf"]["metadata"]


def encoder_golden(name: str) -> Any:
    return json.loads(gzip.decompress((ROOT / f"tests/retrieval/data/{name}.json.gz").read_bytes()))


def charsmap() -> Seeds:
    metadata = encoder_golden("xlmr-cls")["gguf"]["metadata"]
    yield bytes(metadata["tokenizer.ggml.precompiled_charsmap"])


def jinja() -> Seeds:
    yield from (snippet["source"] for snippet in golden("snippets"))
    yield from (path.read_bytes() for path in ROOT.glob("tests/text/templates/*.jinja"))


def grammar() -> Seeds:
    for schema in SCHEMAS.values():
        yield schema
        for part in schema.get("properties", {}).values():
            if isinstance(part, dict):
                yield from (part, part.get("pattern", ""))
    yield from re.findall(
        r'R"\((.*?)\)"', (ROOT / "tests/text/grammar_test.cpp").read_text("utf-8")
    )


def gbnf() -> Seeds:
    source = (ROOT / "tests/text/gbnf_test.cpp").read_text("utf-8")
    yield from re.findall(r'R"g\((.*?)\)g"', source, re.DOTALL)


def access() -> Seeds:
    yield from ['one, "t,w""o"', "# team\r\none  # Ann\r\ntwo,", "localhost:8080", "[::1]"]
    yield 'version = 1\r\n[*]\nc = 512 ; all\n[a/b:Q8_0]\nmodel = "a #1.gguf"\n'


def requests() -> Seeds:
    for chat in golden("chats"):
        fields = {key: chat[key] for key in ("messages", "tools") if key in chat}
        yield fields | {"chat_template_kwargs": chat.get("kwargs"), "max_tokens": 9}
    yield from json.loads((ROOT / "tests/fuzz/requests.json").read_bytes())


def replies() -> Seeds:
    arguments = '{"s": "a\\né", "n": -3, "list": [1.5, {"k": true}]}'
    dsml = "｜DSML｜"
    calls = [  # In the order of syntaxes.h.
        f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>',
        "<tool_call>\n<function=f>\n<parameter=s>\na é\n</parameter>\n"
        "<parameter=list>\n[1.5]\n</parameter>\n</function>\n</tool_call>",
        f'{{"name": "f", "parameters": {arguments}}}',
        '<|tool_call>call:f{s:<|"|>a é<|"|>,n:-3,list:[1.5,{k:true}]}<tool_call|>',
        f'<{dsml}tool_calls>\n<{dsml}invoke name="f">\n<{dsml}parameter name="n" string="false">-3'
        f"</{dsml}parameter>\n</{dsml}invoke>\n</{dsml}tool_calls>",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "So<|end|><|start|>assistant to=functions.f<|channel|>commentary <|constrain|>json"
        f"<|message|>{arguments}<|end|>",
        "<|tool_call_start|>[f(s='a é', n=-3, list=[1.5, {'k': True}]), now()]<|tool_call_end|>",
        '<function name="f"><param name="s"><![CDATA[a<é]]></param><param name="n">-3</param>'
        "</function>",
    ]
    for syntax, call in enumerate(calls):
        for before in "", "<think>\nHm\n</think>\n\nSo:\n", "<|channel>thought\n<channel|>", call:
            yield bytes([syntax, 0]) + (before + call).encode()


# Each fuzzer's seeds, and the sources whose string literals make its dictionary.
TARGETS: dict[str, tuple[Callable[[], Seeds], str]] = {
    "gguf": (gguf, "weights/gguf.cpp"),
    "safetensors": (safetensors, "weights/safetensors.cpp"),
    "block_file": (block_file, "kvcache/tiers/block_file.cpp"),
    "tokenizer": (tokenizer, "text/tokenizer/*"),
    "charsmap": (charsmap, "text/tokenizer/*"),
    "jinja": (jinja, "text/jinja/*"),
    "grammar": (grammar, "text/grammar/**/*.*"),
    "gbnf": (gbnf, "text/grammar/gbnf*"),
    "access": (access, "server/http/*.cpp"),
    "requests": (requests, "server/api/**/*.cpp"),
    "replies": (replies, "text/reply/*"),
    "image": (image, "media/decode/*"),
}


def encode(seed: Any) -> bytes:
    if isinstance(seed, bytes):
        return seed
    return (seed if isinstance(seed, str) else json.dumps(seed, separators=(",", ":"))).encode()


def dictionary(pattern: str) -> str:
    """The sources' short literals that are not prose, in libFuzzer's notation."""
    words: set[bytes] = set()
    for path in ROOT.glob(pattern):
        source = re.sub(r"#include.*|'\\?\"'", "", path.read_text("utf-8"))
        for literal in re.findall(r'"(?:[^"\\\n]|\\.)*"', source):
            if re.fullmatch(r'"(?:[^ \\]|\\[n"]){1,40}"', literal):
                words.add(ast.literal_eval(literal).encode())
    plain = set(range(33, 127)) - set(b'"\\')
    lines = ("".join(chr(b) if b in plain else f"\\x{b:02X}" for b in w) for w in sorted(words))
    return "".join(f'"{line}"\n' for line in lines)
