"""Runs fuzzers, each for some CPU time. Their corpora, logs and findings are kept beside them."""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .seeds import ROOT, TARGETS, dictionary, encode

FLAGS = [
    "-max_len=3000",
    "-timeout=600",
    "-rss_limit_mb=3072",
    "-entropic_scale_per_exec_time=1",  # Inputs that use up a parser's budget are slow.
    "-report_slow_units=600",
    "-print_funcs=0",
    "-print_final_stats=1",
]


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def prepare(name: str, work: Path) -> list[str]:
    """Writes a fuzzer's seeds and dictionary, and returns the arguments that name them."""
    seeds, sources = TARGETS[name]
    corpus = work / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed-{index}").write_bytes(encode(seed))
    (work / "dictionary").write_text(dictionary(sources))
    return [f"-dict={work}/dictionary", f"-artifact_prefix={work}/", str(corpus)]


def fuzz(folder: Path, name: str, seconds: float) -> bool:
    """Whether the fuzzer found nothing."""
    work = folder / name
    command = [str(folder / f"fuzz_{name}"), *FLAGS, *prepare(name, work)]
    with (work / "log").open("wb") as out, subprocess.Popen(command, cwd=ROOT, stderr=out) as child:
        spent = 0.0
        while child.poll() is None:
            spent = cpu_seconds(child.pid)
            if spent >= seconds:
                child.send_signal(signal.SIGUSR1)  # It ends after the input in hand.
            time.sleep(1)
    log = (work / "log").read_text(errors="replace")
    runs = "".join(re.findall(r"number_of_executed_units: (\d+)", log)[-1:]) or "no"
    verdict = "nothing found" if child.returncode == 0 else f"FAILED, see {work}/log"
    print(f"{name}: {runs} inputs in {spent:.0f} s of CPU time: {verdict}", flush=True)
    return child.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the fuzzers were built")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; default: all")
    parser.add_argument("--seconds", type=float, default=600, help="for each; default: 600")
    args = parser.parse_intermixed_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no fuzzer named {min(unknown)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [
            pool.submit(fuzz, args.folder.resolve(), name, args.seconds)
            for name in args.targets or TARGETS
        ]
    return 0 if all(run.result() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
