"""Runs a server inside this program and asks it from asyncio, as a test suite might."""

import asyncio

from s1_client import AsyncClient, Option, Question
from s1_engine import Settings
from s1_server import LocalServer

TREE = """window "Delivery address"
  textbox "Town" value="Sampleton"
  button "Confirm address"
  button "Go back"
"""
QUESTION = Question(
    id="town",
    goal="Which town is filled in?",
    options=[Option(id="London"), Option(id="Sampleton"), Option(id="Springfield")],
)


async def ask(address: str) -> None:
    async with AsyncClient(address) as client:
        response = await client.predict([QUESTION], text=TREE)
    [answer] = response.answers
    print(answer.choice, dict(answer.probabilities))


if __name__ == "__main__":
    # SmolVLM is small enough for a CPU, and only for trying things out.
    with LocalServer(Settings(model="smolvlm", modality="text")) as server:
        asyncio.run(ask(server.address))
