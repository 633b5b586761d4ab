"""The time and memory of `s1 eval` on Banking77, against decider-4b's shape with random weights.

python benchmarks/eval_speed.py banking77-test.csv

The file has the columns `text` and `category`. `--save-questions` alone writes the question that
is asked of each row, for a run on trained weights.
"""

import csv
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
from model_sizes import write_checkpoint

from s1_client import Client
from s1_engine.loading.sources import Source
from s1_server.cli.command import run_command
from s1_server.cli.process import started_server
from s1_server.cli.terminal import print_table

INSTRUCTIONS = "What is this bank customer's message about?"
PADDING = " The rest of this text only makes the file large." * 400


def evaluate(rows: list[list[str]], folder: Path, address: str, *flags: str) -> list[str]:
    """Times the whole command, from its launch to its exit."""
    with (path := folder / "examples.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text", "category", "notes"], *rows])
    command = [sys.executable, "-P", "-m", "s1_server", "eval", str(path), f"--address={address}"]
    command += f"--questions={folder}/questions.json", f"--report={folder}/a.html", "--json"
    started, peak, printed = time.perf_counter(), 0, folder / "printed.json"
    with printed.open("wb") as out, psutil.Popen([*command, *flags], stdout=out) as process:
        while process.poll() is None:  # A child's `ru_maxrss` would begin at this process's size.
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    seconds, file_mib = time.perf_counter() - started, path.stat().st_size / 2**20
    assert json.loads(printed.read_bytes())["rows"] == len(rows)
    return [f"{len(rows)}", f"{file_mib:.1f}", f"{seconds:.1f}", f"{peak / 2**20:.0f}"]


def main(
    file: Path, /, *, save_questions: Path | None = None, base: str = "Qwen/Qwen3.5-4B"
) -> None:
    """Time `s1 eval` on a tenth of the rows, on all, and on all with 20 kB more in each.

    Args:
        file: Banking77's test set.
        save_questions: Write the question to this file, and measure nothing.
        base: The hub id or folder of Qwen3.5-4B's configuration and tokenizer.
    """
    with file.open(encoding="utf-8", newline="") as opened:
        rows = [[row["text"], row["category"]] for row in csv.DictReader(opened)]
    criteria = dict.fromkeys(sorted({category for _, category in rows}, key=str.lower))
    asked = {"category": {"type": "choice", "instructions": INSTRUCTIONS, "criteria": criteria}}
    if save_questions:
        save_questions.write_text(json.dumps(asked, indent=2))
        return
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("questions.json").write_text(json.dumps(asked))
        source = Source(base).fetch(with_weights=False)
        settings = write_checkpoint("decider-4b", folder, source, source)
        with started_server(settings) as (address, _), Client(address) as client:
            tenth = [[f"{text} Thanks.", category] for text, category in rows[::10]]
            table = [evaluate(tenth, folder, address)]
            before = client.server_info().steps.rows
            table.append(evaluate(rows, folder, address))
            info = client.server_info()
            padded = [[*row, PADDING] for row in rows]
            table.append(evaluate(padded, folder, address, "--skip-cache"))
    tokens = (info.steps.rows - before) / len(rows)
    print(f"{info.device_name}, random weights, {len(criteria)} options, {tokens:.0f} tokens a row")
    print_table(["rows", "file, MiB", "seconds", "peak memory, MiB"], table)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
