"""Draw the scoreboard's rates, beside llama.cpp's and vLLM's, as an SVG.

python -m bench.chart SCOREBOARD.json > docs/guide/figures/speed.svg
"""

from __future__ import annotations

import json
import sys
import tomllib
from pathlib import Path

# The label, then the row and the figure in targets.toml.
BARS = (
    ("Qwen3-8B: prefill", "qwen3-8b-q4_k_m", "prefill_tok_s"),
    ("Qwen3-8B: prefill of 32k", "qwen3-8b-q4_k_m", "long_prefill_tok_s"),
    ("Qwen3-8B: decode", "qwen3-8b-q4_k_m", "decode_tok_s"),
    ("Qwen3-8B: output for 32 users", "qwen3-8b-users", "users_output_tok_s"),
    ("Qwen3-8B: output for 128 users", "qwen3-8b-batches", "crowd_output_tok_s"),
    ("Qwen3-8B: decode of 32 sequences", "qwen3-8b-batches", "batch32_tok_s"),
    ("Qwen3-30B-A3B: prefill", "qwen3-30b-a3b-q4_k_m", "prefill_tok_s"),
    ("Qwen3-30B-A3B: decode", "qwen3-30b-a3b-q4_k_m", "decode_tok_s"),
    ("Qwen3-30B-A3B: output for 32 users", "qwen3-30b-a3b-batches", "users_output_tok_s"),
    ("Gemma 4 E4B: prefill", "gemma4-e4b-q8_0", "prefill_tok_s"),
    ("Gemma 4 12B: prefill", "gemma4-12b-q4_0", "prefill_tok_s"),
    ("DeepSeek-V4, 12 layers: prefill", "deepseek-v4-12-layers", "prefill_tok_s"),
    ("DeepSeek-V4, 12 layers: decode", "deepseek-v4-12-layers", "decode_tok_s"),
    ("Qwen3.8-27B: prefill", "qwen3.8-27b-q4_k_m", "prefill_tok_s"),
    ("Qwen3.8-27B: decode", "qwen3.8-27b-q4_k_m", "decode_tok_s"),
    ("Qwen3.8-Flash-Next: prefill", "qwen3.8-flash-next-q2_0", "prefill_tok_s"),
    ("Qwen3.8-Flash-Next: decode", "qwen3.8-flash-next-q2_0", "decode_tok_s"),
)
# The key in targets.toml, then the name and the colour.
PEERS = (("vllm", "vLLM", "#d4a72c"), ("peer", "llama.cpp", "#afb8c1"))
WIDTH, LEFT, TOP, BAR_PITCH, ROW_GAP, LONGEST_BAR = 860, 260, 64, 18, 10, 400


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{words}</text>'


def bar(y: float, length: float, colour: str, label: str) -> str:
    shape = f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="16" fill="{colour}"/>'
    return shape + text(LEFT + length + 6, y + 13, label)


def draw(results: dict[str, dict[str, float]]) -> str:
    targets = tomllib.loads(Path(__file__).with_name("targets.toml").read_text())
    parts = [
        text(LEFT, 28, "Tokens a second on one H100, without speculation", 'font-weight="bold"'),
        text(
            LEFT, 46, "llama.cpp reads the same GGUF files, and vLLM int4 weights of their shapes"
        ),
    ]
    y = TOP
    for label, row, figure in BARS:
        if figure not in results.get(row, {}):
            continue
        ours, target = results[row][figure], targets[row]["figures"][figure]
        bars = [(ours, "#1f6feb", f"tessera {ours:,.0f}")] + [
            (rate, colour, f"{name} {rate:,.0f} (tessera is {ours / rate:.1f}x)")
            for key, name, colour in PEERS
            if (rate := target.get(key))
        ]
        unit = LONGEST_BAR / max(rate for rate, _, _ in bars)  # Each group has its own scale.
        parts.append(text(LEFT - 10, y + 13, label, 'text-anchor="end"'))
        for rate, colour, words in bars:
            parts.append(bar(y, unit * rate, colour, words))
            y += BAR_PITCH
        y += ROW_GAP
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([start, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
