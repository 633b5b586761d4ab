"""Fits a linear probe to one layer's hidden states, and uses it on a live request.

python examples/probe.py examples/tickets.csv examples/ticket-questions.json "My parcel is late."
"""

import argparse
import csv
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from s1_client import Client, Option, Question, to_numpy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "examples", type=Path, help="a CSV file with a state or text column, and labels"
)
parser.add_argument("questions", type=Path, help="as for s1 eval; the first must be a choice")
parser.add_argument("text", help="a new state, to try the probe on")
parser.add_argument("--layer", type=int, help="by default, the one at three quarters of the depth")
parser.add_argument("--address", default="127.0.0.1:50051")
flags = parser.parse_args()

name, asked = next(iter(json.loads(flags.questions.read_bytes()).items()))
options = [Option(id=id, label=label) for id, label in asked["criteria"].items()]
question = Question(id=name, goal=asked.get("instructions"), options=options)
with flags.examples.open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
states, labels = [row.get("state") or row["text"] for row in rows], [row[name] for row in rows]
if unknown := set(labels) - asked["criteria"].keys():
    parser.error(f"the label {min(unknown)!r} is not an option's name")

with Client(flags.address) as client, ThreadPoolExecutor(8) as pool:
    layer = 3 * len(client.server_info().layer_types) // 4 if flags.layer is None else flags.layer
    capture = {"kinds": ["hidden_state"], "layers": [layer]}

    def ask(text: str) -> tuple[np.ndarray, str]:
        """Returns the layer's output at the prompt's last token, and the model's own choice."""
        response = client.predict([question], text=text, capture=capture)
        last = max(response.records, key=lambda record: record.token_end)
        return to_numpy(last.tensor)[0], response.answers[0].choice

    hidden, choices = zip(*pool.map(ask, states), strict=True)
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    held_out = cross_val_predict(probe, np.stack(hidden), labels, cv=folds, method="predict_proba")
    probe.fit(np.stack(hidden), labels)
    print(f"The model's own answer is right for {accuracy_score(labels, choices):.1%}.")
    accuracy = accuracy_score(labels, probe.classes_[held_out.argmax(1)])
    print(f"A probe on layer {layer} is right for {accuracy:.1%} of held-out rows,", end=" ")
    print(f"with a log loss of {log_loss(labels, held_out):.3f}.")

    live, choice = ask(flags.text)
    print(f"For the new text the model says {choice}, and the probe {probe.predict([live])[0]}.")
