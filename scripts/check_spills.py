"""Compiles the CUDA kernels for RTX cards, and fails if a hot one spills registers.

usage: check_spills.py [FILE.cu ...]
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHITECTURES = ("sm_86", "sm_120")
REPORT = re.compile(r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores")

# The portable kernels, which an RTX card runs only if its own fail, and the loading of weights.
COLD = re.compile(r"float_strip_kernel|FloatDots|selected_kernel|paged_kernel|repack_")
# The bytes of stack that these may still have. Any other kernel may have none.
ALLOWED = {
    r"AttentionShape<Mma, \d+, \w+, true>": 72,  # For KV caches other than f16.
    r"AttentionShape<Mma, 576, false": 24,
    r"mma_kernel<Shape<\(Arithmetic\)0,": 40,  # The int8 GEMM, which has 17 layouts' loops.
    r"split_k_kernel<MmaCore, \d+, true>": 176,  # It keeps two sets of sums.
    # These give up registers for more warps on a multiprocessor.
    r"\bmerge_kernel<": 64,
    r"\brope_kernel<128": 40,
    r"\b(score|top_rows)_kernel": 24,
    r"\b(gemv|pairwise_up|sort|survey|gathered)_kernel": 16,
    r"\b(sample|join_many|delta_step|delta_prepare)_kernel": 8,
}


def spills(source: Path, architecture: str) -> list[str]:
    launcher = ["ccache"] if shutil.which("ccache") else []
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, "nvcc", "-std=c++20", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr"]
        command += ["-I.", f"--generate-code=arch=compute{architecture[2:]},code={architecture}"]
        command += ["-Xptxas=-v", "-c", str(source), "-o", f"{folder}/kernels.o"]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        return [f"{source} does not compile for {architecture}:\n{result.stderr}"]
    found = []
    for symbol, stack, stores in REPORT.findall(result.stdout + result.stderr):
        if int(stores) == 0:
            continue
        name = subprocess.check_output(["c++filt", symbol], text=True).strip()
        name = re.sub(r"tessera::gpu::|\(anonymous namespace\)::", "", name)
        allowed = max((size for key, size in ALLOWED.items() if re.search(key, name)), default=0)
        if int(stack) > allowed and not COLD.search(name):
            found.append(f"{source}, {architecture}: {name} spills into {stack} bytes of stack")
    return found


def main() -> int:
    sources = [Path(name) for name in sys.argv[1:]] or [
        path.relative_to(ROOT)
        for folder in ("gpu", "cuda")
        for path in sorted(ROOT.glob(f"kernels/*/{folder}/*.cu"))
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = itertools.product(sources, ARCHITECTURES)
        found = [line for lines in pool.map(lambda job: spills(*job), jobs) for line in lines]
    print(
        *found or [f"No kernel spills more than it may on {' or '.join(ARCHITECTURES)}."], sep="\n"
    )
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
