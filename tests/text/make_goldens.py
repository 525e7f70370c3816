"""Writes goldens/*.json: what `tokenizers`, Jinja2 and transformers make of small cases.

pip install transformers jinja2 && python tests/text/make_goldens.py
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent

CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>"]
TEXTS = [
    "",
    " ",
    "Hello world",
    " the leading space, and the trailing  ",
    "I'm sure they'LL say it's 1234567 or 3.14159²",
    "tabs\tand  spaces\r\n\r\n   then \n\n\nlines\n",
    "def merge(a, b):\n    return [*a, *b]  # ok?!\n/path/to",
    "naïve cafe\u0301 A\u030a \u212b s\u0307\u0323 \u1112\u1161\u11ab",
    "東京タワーは333m。हिन्दी ٣٤ Привет camelCaseWORDS",
    "🧬 👩\u200d👧 \x00\x04\x1d \u180e\u180e\u00a0\u0085\u3000x \u2581",
    "<s>one</s> two <|im_start|>user\nhi<|im_end|>\n<|im_<think> x",
    "a  <left>  b  <right>  c solo solos _solo <soft> e\u0301<soft>",
    " unmergeable",
]
UNSEEN = ["Ω≈ç ЖЖ\x7f the", "   a" + " " * 21 + "b" * 9]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
SUFFIX = CONTRACTIONS.removesuffix("|") + "?"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPLITS = {
    "llama-bpe": [CONTRACTIONS + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES],
    "qwen2": [CONTRACTIONS + LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES],
    "qwen35": [
        CONTRACTIONS + LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + SPACES
    ],
    "tekken": [
        f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"
        + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
        + SPACES
    ],
    "gpt-4o": [
        f"{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}"
        + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
        + SPACES
    ],
    "minicpm5": [
        r"\p{N}{1,3}",
        CONTRACTIONS + LEAD + r"\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES,
    ],
    "laguna": [
        r"[^\n]+|\n+",
        CONTRACTIONS + LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES,
    ],
    "deepseek-coder": [
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        + SPACES,
    ],
}


def train(tokenizer: Tokenizer, alphabet: list[str], extra: list[str], **options: Any) -> None:
    """Learns merges from the texts; `extra` tokens are ones that no merge reaches."""
    trainer = trainers.BpeTrainer(vocab_size=440, initial_alphabet=alphabet, show_progress=False)
    # As in real vocabularies, no merge leads to a control token.
    tokenizer.train_from_iterator([text for text in TEXTS[:-1] if "<s>" not in text], trainer)
    learnt = json.loads(tokenizer.to_str())["model"]
    vocab = {token: i for i, token in enumerate([*learnt["vocab"], *extra])}
    tokenizer.model = models.BPE(vocab, [tuple(pair) for pair in learnt["merges"]], **options)


def byte_level(name: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in SPLITS.get(name, [])]
    digits = [pre.Digits(individual_digits=True)] if name == "smollm" else []
    to_bytes = pre.ByteLevel(add_prefix_space=name == "added", use_regex=not splits)
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    # Merges learnt without splitting cross the words' edges, so a wrong split shows.
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    # SmolLM2 lacks some bytes, and drops them.
    alphabet = [] if name == "smollm" else pre.ByteLevel.alphabet()
    whole_words = name in ("llama-bpe", "tekken", "minicpm5")
    train(tokenizer, alphabet, ["Ġunmergeable"], ignore_merges=whole_words)
    tokenizer.pre_tokenizer = pre.Sequence([*splits, *digits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece(name: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    if name in ("prepend", "prepend-normalized"):
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        scheme = name.removeprefix("metaspace-")
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=scheme == "always")
    fallback = name != "metaspace-always"
    extra = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256) if fallback)]
    train(tokenizer, [], extra, unk_token="<unk>", fuse_unk=True, byte_fallback=fallback)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


def gemma(_: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    # As in Gemma's vocabulary, newlines merge only with one another.
    tokenizer.pre_tokenizer = pre.Split(Regex(r"\n+"), "isolated")
    extra = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    train(tokenizer, [], extra, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def add_tokens(name: str, tokenizer: Tokenizer) -> Tokenizer:
    normalized = name == "prepend-normalized"
    tokenizer.add_special_tokens([AddedToken(token, normalized=normalized) for token in CONTROL])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if name == "added":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens(
            [
                AddedToken("<left>", lstrip=True, normalized=False),
                AddedToken("<right>", rstrip=True, normalized=False),
                AddedToken("solo", single_word=True),
                AddedToken("<soft>", normalized=True),
            ]
        )
    if name in ("llama-bpe", "tekken", "prepend", "gemma4"):
        bos = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[bos])
    return tokenizer


def tokenizer_golden(name: str, tokenizer: Tokenizer, gguf: str | None) -> dict[str, Any]:
    cases = []
    for text in TEXTS + UNSEEN:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        tokenizer.encode_special_tokens = True
        plain = tokenizer.encode(text).ids
        tokenizer.encode_special_tokens = False
        case = {"text": text, "ids": ids, "plain_with_bos": plain}
        if name != "prepend-normalized":  # There, `tokenizers` decodes "<s>" with a space.
            case["decoded"] = tokenizer.decode(ids, skip_special_tokens=False)
        cases.append(case)
    return {"name": name, "gguf": gguf, "tokenizer": json.loads(tokenizer.to_str()), "cases": cases}


SNIPPETS = [
    # White space.
    "a\n  {% if true %}\n  b\n  {% endif %}\nc\n",
    "a\r\n\t{# note #}\r\n  {{ 1 }}\r\n  {%+ if true +%}\nb {% endif %} \n\n",
    "a \n {{- 1 -}} \n b {#- x -#}  c {%- if 1 -%} \n d {%- endif %}",
    "{% raw %}\n {{ x }} {% if %}\n  {% endraw %}\n}} %} { {%- raw -%} y {%- endraw -%} z",
    # Literals and operators.
    r"""{{ 'a\tb\x41\u00e9\101\q' "c'" }}{{ '}}' }}{{ {'a': {'b': 1}} }}{{ 1_000 }}""",
    "{{ [1.0, 1e16, 1e-5, 0.0001, 123456789.125, 1e15, none, true, (1,), (), (1, 2), nothing] }}",
    r"""{{ ["it's", 'a"b', 'both\'"', 'é\n\x00\x7f\u200d🧬\\'] }}""",
    "{{ [7 // 2, -7 // 2, 7 % -3, 7 / 2, 2 ** 10, 2 ** -1, 7.5 // 2, -7.5 % 2, true + 1] }}",
    "{{ 1 + 2 * 3 ~ '' if false else 'a' + 1 ~ 2 * 2 }} {{ 'ab' * 2 }} {{ 2 * [0] + [1] }}",
    "{{ [1 < 2 < 3, 1 < 3 < 2, (1 < 3) < 2, 1 == 1.0, 'a' < 'b', [1, 2] <= [1, 3], [1] == (1,)] }}",
    "{{ [0 or '' or 'x', 1 and [], not 1 in [2], 'b' not in 'abc', 'a' in {'a': 0}, 1 in no] }}",
    "{{ 'yes' if no }}|{{ no }}|{{ no | length }}|{{ no ~ 1 }}|{{ none.x }}|{{ [1][5] }}",
    "{{ '%s is %d%% %r' % ('x', 5, 'y') }} {{ '%s' | format([1]) }}",
    "{{ '{} {{}} {n}'.format(1, n='x') }} {{ '{1}{0}'.format('a', 'b') }}",
    "{% set s = 'aé東🧬z' %}{{ [s[1], s[-2], s[1:3], s[::-1], s[:-9], s[3:1], s[4:0:-2]] }}",
    "{% set l = [0, 1, 2, 3] %}{{ [l.1, l[1:], l[:-1], l[::2], l[-9:9], l[9::-1], l.index(2)] }}",
    "{% set d = {'items': 1, 'k': none} %}{{ [d['items'], d.get('x', 2), d.get('x'), d.k] }}"
    "{{ d.items() | list }}{{ d.keys() | list }}{{ d.values() | list }}{{ dict(d, z=0) }}",
    # Statements.
    "{% set x = 0 %}{% for i in [1, 2] %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}",
    "{% set n = namespace(s=0) %}{% for i in range(1, 9, 3) %}{% set n.s = n.s + i %}{% endfor %}"
    "{{ n.s }}{{ n.other is defined }}",
    "{% for a, (b, c) in [(1, 'xy'), (2, 'zw')] if a > 1 %}{{ b, c, loop.length }}{% endfor %}",
    "{% for c in 'abc' %}{{ [loop.index, loop.revindex, loop.first, loop.last, loop.previtem,"
    " loop.nextitem, loop.cycle(0, 1)] }}{% endfor %}{% for x in no %}{% else %}none{% endfor %}",
    "{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 4 %}{% break %}{% endif %}"
    "{% for j in [1] %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% macro f(n, by=n - 1) %}{{ n }}{{ late }}{{ f(by) if n }}{% endmacro %}"
    "{% set late = '!' %}{{ f(2) }}{{ f(by=0, n=5) | length }}",
    "{% set a | upper | trim %} x{% set b = 1 %} {% endset %}{{ a }}{{ b }}"
    "{% filter replace('a', 'b') | title %}aa a{% endfilter %}",
    # Methods.
    "{{ [' a  b\u3000'.split(), ' a b c '.split(none, 1), ' a b c '.rsplit(none, 1),"
    " 'a,,b'.split(','), 'a,b,c'.rsplit(',', 1), ''.split(), ''.split(',')] }}",
    r"{{ ['a\r\nb\n\nc\n'.splitlines(), 'a\nb'.splitlines(true), 'a=b=c'.partition('='),"
    " 'ab'.rpartition('='), 'éxé'.strip('é'), ' a '.lstrip(), ' a '.rstrip()] }}",
    "{{ ['abc'.startswith(('x', 'a')), 'abc'.endswith('b', 0, 2), 'éab'.find('b'),"
    " 'abab'.find('a', 1), 'abab'.rfind('a'), 'a'.find('z'), 'aaa'.count('aa')] }}",
    "{{ ['straße é'.upper(), 'ÉA'.lower(), 'it\\'s a_b'.title(), 'aB c'.capitalize(),"
    " 'aaa'.replace('a', 'b', 2), 'ab'.replace('', '-'), '-'.join('xy'), 'ab'.removeprefix('a'),"
    " 'ab'.removesuffix('a'), '12'.isdigit(), ''.isspace(), 'a1'.isalnum(), 'A1'.isupper()] }}",
    # Filters.
    r"""{% set v = {'z': [1, 2.5, none, true], 'é': '<"\n\x01🧬>', 'e': {}, 'l': []} %}"""
    "{{ v | tojson }}{{ v | tojson(indent=2) }}{{ {1: 2} | tojson }}"
    "{{ v | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
    "{% set p = [{'n': 'b', 'a': {'x': 2}}, {'n': 'A', 'a': {'x': 1}}, {'n': 'a', 'a': {}}] %}"
    "{{ p | map(attribute='a.x', default=0) | list }}{{ p | sort(attribute='n') | join('', 'n') }}"
    "{{ p | selectattr('a.x', 'defined') | map(attribute='n') | map('upper') | list }}"
    "{{ p | unique(attribute='n') | list | length }}{{ p[:2] | sum(attribute='a.x') }}",
    "{{ [[0, 1, 2] | select | list, [1, 2] | reject('in', [2]) | list, 'kept' if [] | select,"
    " [3, 1] | min, ['a', 'B'] | max, [1, 2] | reverse | list, 'ab' | last, [] | first,"
    " {'b': 1, 'A': 2} | dictsort, {'a': 1, 'b': 2} | dictsort(by='value', reverse=true)] }}",
    "{{ ['42' | int, ' 4.7 ' | int, 'x' | int(7), -2.9 | int, '1e3' | float, -3 | abs, 2.5 | round,"
    " 2.675 | round(2), 1.21 | round(1, 'ceil'), no | default(1), '' | d(2, true), none | d(3)] }}",
    r"{{ 'a\n\nb\n' | indent(2) }}|{{ 'a\n\nb' | indent('>', true, true) }}",
    "{{ '<a>' | safe + '<b>' }}{{ '<a>' | safe ~ '<b>' }}{{ '\"&' | e | e }}{{ 'a-b c' | title }}",
    # Tests.
    "{% for v in [no, none, true, 1, 1.5, 's', [], {}] %}{{ [v is defined, v is none,"
    " v is boolean, v is integer, v is number, v is string, v is iterable, v is sequence,"
    " v is mapping, v is true] | map('int') | join }} {% endfor %}",
    "{{ [6 is divisibleby 3, 1 is not even, 1 is in [1], 1 is sameas true, 2 is gt(1),"
    " range is callable, strftime_now('%Y') | int > 2000] }}",
    # Failures.
    "{{ no.x }}",
    "{{ 'a' + 1 }}",
    "{{ 'a' + none }}",
    "{{ 1 / 0 }}",
    "{{ no | tojson }}",
    "{{ 1 | nonesuch }}",
    "{{ [].append(1) }}",
    "{{ range(100001) }}",
    "{% for x in none %}{% endfor %}",
    "{% set a, b = [1] %}",
    "{% set d = {} %}{% set d.x = 1 %}",
    "{% macro f() %}{% endmacro %}{{ f(1) }}",
    "{% if 1 %}",
    "{% endfor %}",
    "{% break %}",
    "{{ 'open }}",
    "{{ (1 }}",
    "{# open",
    "{{ raise_exception('No ' ~ 1) }}",
]

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"properties": {"town": {"type": "string"}, "days": {"maximum": 7.5}}},
    },
}
CALL = {"function": {"name": "weather", "arguments": {"town": "Zürich", "days": None}}}
QUESTION = {"role": "user", "content": " Is it cold in 東京?\n"}
CHATS: list[dict[str, Any]] = [
    {"messages": [QUESTION]},
    {"messages": [QUESTION], "kwargs": {"enable_thinking": False}},
    {"messages": [QUESTION, QUESTION]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief. "},
            QUESTION,
            {"role": "assistant", "content": "<think>hm</think>\n\nYes"},
        ],
        "add_generation_prompt": False,
    },
    {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": None, "reasoning": " ask ", "tool_calls": [CALL]},
            {"role": "tool", "content": "3"},
            {"role": "tool", "content": "rain"},
        ],
        "tools": [TOOL],
    },
]


def chat_golden(tokenizer: Any, source: str, chat: dict[str, Any]) -> dict[str, Any]:
    def apply(**options: Any) -> Any:
        return tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            chat_template=source,
            add_generation_prompt=chat.get("add_generation_prompt", True),
            **chat.get("kwargs", {}),
            **options,
        )

    try:
        return {"text": apply(tokenize=False), "ids": apply(return_dict=False)}
    except Exception as error:  # raise_exception() throws Jinja's base class itself.
        raised = type(error).__name__ == "TemplateError"
        return {"raised": str(error)} if raised else {"fails": True}


def write(name: str, rows: list[dict[str, Any]]) -> None:
    lines = [json.dumps(row, ensure_ascii=False, separators=(",", ":")) for row in rows]
    (HERE / "goldens" / name).write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")


def main() -> None:
    # Each style, with its name in GGUF if it has one.
    styles = {name: (byte_level, name) for name in ["gpt-2", "smollm", *SPLITS]} | {
        "added": (byte_level, None),
        "prepend": (sentence_piece, "llama"),
        "prepend-normalized": (sentence_piece, None),
        "metaspace-first": (sentence_piece, None),
        "metaspace-always": (sentence_piece, None),
        "gemma4": (gemma, "gemma4"),
    }
    built = {name: add_tokens(name, build(name)) for name, (build, _) in styles.items()}
    write("tokenizers.json", [tokenizer_golden(n, built[n], styles[n][1]) for n in styles])

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=built["llama-bpe"], bos_token="<s>", eos_token="</s>"
    )
    snippets = [{"source": s, **chat_golden(tokenizer, s, CHATS[0])} for s in SNIPPETS]
    write("snippets.json", [{k: v for k, v in row.items() if k != "ids"} for row in snippets])
    chats = [
        {"template": path.name, **chat, **chat_golden(tokenizer, path.read_text("utf-8"), chat)}
        for path in sorted((HERE / "templates").glob("*.jinja"))
        for chat in CHATS
    ]
    write("chats.json", chats)


if __name__ == "__main__":
    main()
