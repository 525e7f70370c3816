"""Check that includes point one way, and that only kernels/ sees a back end's headers."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each folder may include directly. It may also include whatever those may.
USES = {
    "cli": ["server", "bench"],
    "bench": ["runtime"],
    "server": ["scheduler", "text"],
    "scheduler": ["runtime"],
    "runtime": ["models", "kvcache"],
    "models": ["weights", "media"],
    "weights": ["kernels"],
    "kvcache": ["kernels"],
    "text": ["kernels"],
    "media": ["kernels"],
    "kernels": [],
}
BACK_END = re.compile(r"^kernels/\w+/(cpu|gpu|cuda|hopper|hip)/|^(cuda|hip/|hwy/)")
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)


def reachable(folder: str) -> set[str]:
    return {folder}.union(*map(reachable, USES[folder]))


def faults(root: Path) -> Iterator[str]:
    for folder in USES:
        # The rest of bench/ is programs of their own.
        for path in sorted((root / folder / ("ops" if folder == "bench" else "")).rglob("*")):
            if path.suffix not in (".cpp", ".h", ".cu", ".cuh"):
                continue
            for header in INCLUDE.findall(path.read_text()):
                owner = header.split("/")[0]
                if owner in (*USES, "tests") and owner not in reachable(folder):
                    yield f"{path.relative_to(root)}: {folder}/ may not include {header}"
                elif folder != "kernels" and BACK_END.match(header):
                    yield f"{path.relative_to(root)}: only kernels/ may include {header}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parents[1])) or 0)
