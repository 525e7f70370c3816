"""What the tests need from a GGUF file: a few facts, and a copy that knows tools and reasoning."""

import shutil
import struct
from pathlib import Path

MARKUP = ("<tool_call>", "</tool_call>", "<think>", "</think>")

_I32, _F32 = 5, 6
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_U32, _STRING, _ARRAY, _U64 = 4, 8, 9, 10
_NORMAL_TOKEN, _USER_DEFINED_TOKEN = 1, 4
_HEADER = struct.Struct("<4sIQQ")


def _read(file, kind):
    """An array comes back as (element kind, list)."""
    if kind == _STRING:
        return file.read(_read(file, _U64)).decode(errors="surrogateescape")
    if kind == _ARRAY:
        element, count = _read(file, _U32), _read(file, _U64)
        return element, [_read(file, element) for _ in range(count)]
    layout = "<" + _SCALARS[kind]
    return struct.unpack(layout, file.read(struct.calcsize(layout)))[0]


def _pack(kind, value):
    if kind == _STRING:
        data = value.encode(errors="surrogateescape")
        return _pack(_U64, len(data)) + data
    if kind == _ARRAY:
        element, items = value
        head = _pack(_U32, element) + _pack(_U64, len(items))
        return head + b"".join(_pack(element, item) for item in items)
    return struct.pack("<" + _SCALARS[kind], value)


class ModelFile:
    def __init__(self, path):
        self.path = str(path)
        self._kinds, self._meta = {}, {}
        with open(path, "rb") as file:
            magic, self._version, self._tensors, entries = _HEADER.unpack(file.read(_HEADER.size))
            if magic != b"GGUF":
                raise ValueError(f"{path} is not a GGUF file")
            for _ in range(entries):
                key = _read(file, _STRING)
                self._kinds[key] = _read(file, _U32)
                self._meta[key] = _read(file, self._kinds[key])
            self._metadata_end = file.tell()
        meta = self._meta
        self.name = meta.get("general.name", "")
        self.trained_ctx = meta[meta["general.architecture"] + ".context_length"]
        self.window = meta.get(meta["general.architecture"] + ".attention.sliding_window", 0)
        self.vocab = meta["tokenizer.ggml.tokens"][1]
        self.eos = meta["tokenizer.ggml.eos_token_id"]
        self.template = meta.get("tokenizer.chat_template", "")

    def with_markup(self, path, tags=MARKUP, **settings):
        """Writes a copy that uses markup.jinja and has its last ordinary tokens become `tags`.

        `settings` become its general.sampling keys.
        """
        meta = dict(self._meta)
        tokens, types = list(self.vocab), list(meta["tokenizer.ggml.token_type"][1])
        ordinary = [token for token, kind in enumerate(types) if kind == _NORMAL_TOKEN]
        gone = set()
        for tag in (tag for tag in tags if tag not in tokens):
            token = ordinary.pop()
            gone.add(tokens[token])
            tokens[token], types[token] = tag, _USER_DEFINED_TOKEN
        arrays = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
        if "tokenizer.ggml.merges" in meta:
            arrays["tokenizer.ggml.merges"] = [
                merge
                for merge in meta["tokenizer.ggml.merges"][1]
                if gone.isdisjoint([*merge.split(" "), merge.replace(" ", "")])
            ]
        meta |= {key: (meta[key][0], items) for key, items in arrays.items()}
        meta["tokenizer.chat_template"] = Path(__file__).with_name("markup.jinja").read_text()
        kinds = dict(self._kinds)
        for name, value in settings.items():
            key = f"general.sampling.{name}"
            meta[key], kinds[key] = value, _F32 if isinstance(value, float) else _I32

        alignment = meta.get("general.alignment", 32)
        with open(self.path, "rb") as source, open(path, "wb") as out:
            out.write(_HEADER.pack(b"GGUF", self._version, self._tensors, len(meta)))
            for key, value in meta.items():
                kind = kinds.get(key, _STRING)
                out.write(_pack(_STRING, key) + _pack(_U32, kind) + _pack(kind, value))
            source.seek(self._metadata_end)
            for _ in range(self._tensors):
                name, rank = _read(source, _STRING), _read(source, _U32)
                shape_type_offset = source.read(8 * rank + 12)
                out.write(_pack(_STRING, name) + _pack(_U32, rank) + shape_type_offset)
            source.read(-source.tell() % alignment)
            out.write(bytes(-out.tell() % alignment))
            shutil.copyfileobj(source, out)
        return ModelFile(path)
