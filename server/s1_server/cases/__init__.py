"""The bundled requests that `s1 bench`, `s1 verify` and `s1 demo` send."""

import io
import json
import re
from pathlib import Path

from PIL import Image

from s1.v1.decision_pb2 import PredictRequest

FOLDER = Path(__file__).parent


def load() -> dict[str, PredictRequest]:
    return {
        name: PredictRequest(
            image=(FOLDER / case["image_file"]).read_bytes() if "image_file" in case else None,
            text=case.get("text"),
            questions=case["questions"],
        )
        for name, case in json.loads((FOLDER / "cases.json").read_bytes()).items()
    }


def new_question(case: PredictRequest, number: int) -> PredictRequest:
    """Returns the case's screen with one short question, which differs for 10,000 numbers."""
    asked = PredictRequest(image=case.image, text=case.text, questions=case.questions[:1])
    asked.questions[0].goal = f"Open order {number % 10_000:04}"
    return asked


def variant(case: PredictRequest, number: int) -> PredictRequest:
    """Returns the case with a screen of the same length, which differs for 10,000 numbers."""
    if case.text:  # Each digit is one token.
        text = re.sub(r"\d{4}", f"{number % 10_000:04}", case.text, count=1)
        return PredictRequest(text=text, questions=case.questions)
    image = Image.open(io.BytesIO(case.image)).convert("RGB")
    image.putpixel((0, 0), tuple(number.to_bytes(3)))
    file = io.BytesIO()
    image.save(file, "PNG")
    return PredictRequest(image=file.getvalue(), questions=case.questions)
