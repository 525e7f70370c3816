"""Scores a small multiple-choice task with lm-evaluation-harness twice: through tessera's
/v1/completions, and with transformers in float32. Fails unless the log-likelihoods agree.

usage: python -m tests.evaluation.compare_backends build/tessera [FLAGS OF tessera serve]

The questions and their answers were written by a model.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

from bench.serving import HOST, free_port, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 0.05  # Nats, over a whole choice. A token that is out of place costs several.


def questions(**_):
    lines = Path(__file__).with_name("questions.jsonl").read_text().splitlines()
    return {"test": datasets.Dataset.from_list([json.loads(line) for line in lines])}


def evaluate(backend, **arguments):
    """The accuracy, and each choice's log-likelihood and whether it is the greedy continuation."""
    task = {
        "task": "questions",
        "custom_dataset": questions,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    result = lm_eval.simple_evaluate(
        model=backend,
        model_args=arguments,
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        batch_size=8,
        device="cpu",
        bootstrap_iters=0,
    )
    samples = sorted(result["samples"]["questions"], key=lambda sample: sample["doc_id"])
    scores = [score for sample in samples for score in sample["filtered_resps"]]
    return result["results"]["questions"]["acc,none"], scores


def main():
    tessera, *flags = sys.argv[1:]
    folder = json.loads(subprocess.check_output([tessera, "inspect", "-hf", MODEL, "--json"]))[
        "path"
    ]
    port = free_port()
    command = shlex.join(
        [tessera, "serve", "-m", folder, "--port", str(port), "-c", "4096", *flags]
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(command, Path(folder), port, Path(scratch) / "server.log", timeout=300),
    ):
        url = f"http://{HOST}:{port}/v1/completions"
        accuracy, ours = evaluate("local-completions", model=folder, base_url=url)
    reference_accuracy, theirs = evaluate("hf", pretrained=folder, dtype="float32")

    pairs = list(zip(ours, theirs, strict=True))
    gaps = [abs(our[0] - their[0]) for our, their in pairs]
    same_greedy = sum(our[1] == their[1] for our, their in pairs)
    print(f"Accuracy: {accuracy:.4f} through tessera, {reference_accuracy:.4f} with transformers")
    print(f"{len(gaps)} log-likelihoods differ by {sum(gaps) / len(gaps):.4f} on average, ", end="")
    print(f"and {max(gaps):.4f} at most; {same_greedy} agree on whether the choice is greedy")
    if max(gaps) > TOLERANCE or accuracy != reference_accuracy:
        sys.exit("The two back ends disagree.")


if __name__ == "__main__":
    main()
