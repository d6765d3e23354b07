"""Holds lm-eval's local-completions back end on lockstep to its hf back end.

The task is made here from Python's own manual: which of four endings finishes a passage. It passes
if lockstep is at least as close to transformers in fp32 as transformers in bf16 is.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

from cpu_server import SMOLLM2, serve

PASSAGE_WORDS, ENDING_WORDS, NUM_ENDINGS = 48, 6, 4


@dataclass
class Scores:
    accuracy: float
    loglikelihoods: list[float]  # Of every ending of every passage.
    is_greedy: list[bool]


def write_task(folder: Path, num_questions: int) -> None:
    words = " ".join(topics[key] for key in sorted(topics)).split()
    draw = random.Random(0)
    with (folder / "questions.jsonl").open("w") as file:
        for _ in range(num_questions):
            starts = draw.sample(range(PASSAGE_WORDS, len(words) - ENDING_WORDS), NUM_ENDINGS)
            label = draw.randrange(NUM_ENDINGS)
            question = {
                "passage": " ".join(words[starts[label] - PASSAGE_WORDS : starts[label]]),
                "endings": [" ".join(words[start : start + ENDING_WORDS]) for start in starts],
                "label": label,
            }
            print(json.dumps(question), file=file)
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "passage",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "endings.yaml").write_text(json.dumps(task))


def evaluate(lm_eval: str, task_folder: Path, back_end: str, settings: str) -> Scores:
    with tempfile.TemporaryDirectory() as out:
        task = ["--tasks", "endings", "--include_path", str(task_folder)]
        model = ["--model", back_end, "--model_args", settings, "--device", "cpu"]
        options = ["--batch_size", "8", "--log_samples", "--output_path", out]
        subprocess.run([lm_eval, *task, *model, *options], check=True, stdout=sys.stderr)
        (log,) = Path(out).rglob("samples_*.jsonl")
        samples = [json.loads(line) for line in log.read_text().splitlines()]
    answers = [answer for sample in samples for answer in sample["filtered_resps"]]
    return Scores(
        fmean(sample["acc"] for sample in samples),
        [float(loglikelihood) for loglikelihood, _ in answers],
        [is_greedy == "True" for _, is_greedy in answers],
    )


def distance(scores: Scores, reference: Scores) -> tuple[float, float, float, int]:
    """In accuracy, in mean and largest log-likelihood, and in verdicts on being greedy."""
    pairs = zip(scores.loglikelihoods, reference.loglikelihoods, strict=True)
    errors = [abs(own - other) for own, other in pairs]
    flips = sum(a != b for a, b in zip(scores.is_greedy, reference.is_greedy, strict=True))
    return abs(scores.accuracy - reference.accuracy), fmean(errors), max(errors), flips


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lm-eval", default="lm_eval", help="from pip install 'lm-eval[api,hf]'")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--questions", type=int, default=50)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, serve(arguments.model, "-np", 2) as server:
        write_task(Path(name), arguments.questions)
        ours, fp32, bf16 = (
            evaluate(arguments.lm_eval, Path(name), back_end, settings)
            for back_end, settings in [
                (
                    "local-completions",
                    f"model={arguments.model},base_url={server.url}/v1/completions",
                ),
                ("hf", f"pretrained={arguments.model},dtype=float32"),
                ("hf", f"pretrained={arguments.model},dtype=bfloat16"),
            ]
        )
    print("| Back end | Accuracy | Mean error | Largest | Greedy verdicts changed |")
    print("|---|---|---|---|---|")
    for label, scores in ("`hf`, fp32", fp32), ("`hf`, bf16", bf16), ("lockstep", ours):
        _, mean, largest, flips = distance(scores, fp32)
        print(f"| {label} | {scores.accuracy:.2f} | {mean:.4f} | {largest:.4f} | {flips} |")
    if any(a > b for a, b in zip(distance(ours, fp32), distance(bf16, fp32), strict=True)):
        sys.exit("lockstep is further from fp32 than bf16 is")


if __name__ == "__main__":
    main()
