"""Files of labelled examples, and `s1 eval` on them."""

import json
from typing import NamedTuple

from s1_server import cli

ASKED = {
    "team": {"type": "choice", "criteria": {"billing": "Charges", "sales": None, "tech": None}},
    "refund": {"type": "noul", "instructions": "Money back?"},
    "anger": {"type": "score", "criteria": ["Calm", "Annoyed", "Furious"]},
}


class Ended(NamedTuple):
    status: int
    out: str
    error: str

    @property
    def json(self):
        return json.loads(self.out)


def command(capsys, *arguments):
    status = cli.main(list(map(str, arguments)))
    return Ended(status, *capsys.readouterr())


def write_lines(path, lines):
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


def example(state, questions=ASKED, **labels):
    return {"model": "jev-latest", "state": state, "questions": questions, "labels": labels}
