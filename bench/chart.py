"""Draw the scoreboard's rates, as multiples of llama.cpp's, as an SVG.

python -m bench.chart SCOREBOARD.json > docs/guide/speed.svg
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
    ("Qwen3-30B-A3B: prefill", "qwen3-30b-a3b-q4_k_m", "prefill_tok_s"),
    ("Gemma 4 E4B: prefill", "gemma4-e4b-q8_0", "prefill_tok_s"),
    ("Gemma 4 12B: prefill", "gemma4-12b-q4_0", "prefill_tok_s"),
    ("DeepSeek-V4, 12 layers: prefill", "deepseek-v4-12-layers", "prefill_tok_s"),
    ("DeepSeek-V4, 12 layers: decode", "deepseek-v4-12-layers", "decode_tok_s"),
    ("Qwen3.8-27B: prefill", "qwen3.8-27b-q4_k_m", "prefill_tok_s"),
    ("Qwen3.8-27B: decode", "qwen3.8-27b-q4_k_m", "decode_tok_s"),
    ("Qwen3.8-Flash-Next: prefill", "qwen3.8-flash-next-q2_0", "prefill_tok_s"),
    ("Qwen3.8-Flash-Next: decode", "qwen3.8-flash-next-q2_0", "decode_tok_s"),
)
WIDTH, LEFT, TOP, ROW_HEIGHT, LONGEST_BAR = 820, 240, 48, 46, 400


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{words}</text>'


def bar(y: float, length: float, colour: str, label: str) -> str:
    shape = f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="16" fill="{colour}"/>'
    return shape + text(LEFT + length + 6, y + 13, label)


def draw(results: dict[str, dict[str, float]]) -> str:
    targets = tomllib.loads(Path(__file__).with_name("targets.toml").read_text())
    rates = [
        (label, results[row][figure], targets[row]["figures"][figure].get("peer"))
        for label, row, figure in BARS
        if figure in results.get(row, {})
    ]
    unit = LONGEST_BAR / max((ours / peer for _, ours, peer in rates if peer), default=1)
    title = "Tokens a second on one H100, from the same GGUF files"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" '
        f'height="{TOP + ROW_HEIGHT * len(rates)}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 28, title, 'font-weight="bold"'),
    ]
    for index, (label, ours, peer) in enumerate(rates):
        y = TOP + index * ROW_HEIGHT
        parts.append(text(LEFT - 10, y + 21, label, 'text-anchor="end"'))
        if peer is None:  # A bar's length is a multiple of the peer's.
            parts.append(text(LEFT, y + 21, f"tessera {ours:,.0f} (llama.cpp not measured)"))
            continue
        parts += [
            bar(y, unit * ours / peer, "#1f6feb", f"tessera {ours:,.0f} ({ours / peer:.1f}x)"),
            bar(y + 18, unit, "#afb8c1", f"llama.cpp {peer:,.0f}"),
        ]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
