"""Mixed requests, served in every way that could change an answer. For a model of any size."""

import asyncio
import itertools
import random

import numpy as np

from s1_client import AsyncClient, Client
from s1_server import LocalServer
from s1_server.cli.process import started_server
from support.samples import encode, noise, question

SIZES = [(90, 70), (320, 240), (240, 320), (257, 27), (640, 480), (1280, 800)]
GOALS = ["", "Accept this address", "Go back " * 12]
WAVE = 2  # Screens whose states all fit in the cache together.


def mixed_requests(count, longest):
    """Lists of requests about one screen. Those of some trees ask for sparse attention."""
    draw = random.Random(0)
    sizes = [size for size in SIZES if size[0] * size[1] <= 1024 * longest]

    def screen(number):
        if number % 2:
            image = noise(*sizes[number // 2 % len(sizes)], seed=number)
            forms = encode(image, compress_level=1), encode(image, "JPEG"), np.asarray(image)
            return {"image": draw.choice(forms)}
        length = longest if number % 50 == 0 else draw.choice([1, 40, 64, 300, longest // 8])
        return {"text": "".join(draw.choices("0123456789", k=length)) + f" #{number}"}

    def request(screen):
        goals = GOALS if len(screen.get("text", "")) < 400 else GOALS[:1]
        questions = [
            question(draw.choice(goals), *map(str, range(draw.choice([1, 2, 5, 26]))), id=str(n))
            for n in range(draw.choice([1, 1, 2, 8]))
        ]
        is_sparse = "text" in screen and draw.random() < 0.1
        return {
            "questions": questions,
            "page_budget": 6 * is_sparse,
            "dense_questions": False,
            **screen,
        }

    screens = map(screen, range(count // 4))
    return [[request(screen) for _ in range(4)] for screen in screens]


def assert_served_alike(settings, count, longest, tolerance):
    """Against each request alone and cold. A `tolerance` of 0 asks for the same logits' bits."""
    by_screen, draw = mixed_requests(count, longest), random.Random(1)
    requests = list(itertools.chain.from_iterable(by_screen))
    assert len(requests) == count

    def check(address, some, **more):
        responses = asyncio.run(_in_random_batches(address, some, draw, more))
        for request, response in zip(some, responses, strict=True):
            for ours, expected in zip(response.answers, alone[id(request)].answers, strict=True):
                field = "probabilities" if tolerance else "logits"
                a, b = getattr(ours, field), getattr(expected, field)
                assert max(abs(a[option] - b[option]) for option in b) <= tolerance

    with LocalServer(settings) as server, Client(server.address) as client:
        alone = {id(request): client.predict(**request, skip_cache=True) for request in requests}
        assert len({str(response.answers[0].logits) for response in alone.values()}) > count / 2

        passes = _passes(client)
        check(server.address, draw.sample(requests, count), skip_cache=True)
        assert _passes(client) - passes < 0.9 * passes, "too few steps were shared"
        assert client.server_info().cache.misses == 0

        for first in range(0, len(by_screen), WAVE):
            wave = list(itertools.chain.from_iterable(by_screen[first : first + WAVE]))
            check(server.address, wave)
            misses = client.server_info().cache.misses
            check(server.address, wave)
            assert client.server_info().cache.misses == misses, "some were not from the cache"

        before = client.server_info().cache
        check(server.address, draw.sample(requests, count))
        assert before.evictions and client.server_info().cache.misses > 1.5 * before.misses

    with started_server(settings) as (address, _), Client(address) as client:
        check(address, draw.sample(requests, count))
        assert client.server_info().cache.misses


def _passes(client):
    graphs = client.server_info().graphs
    return graphs.replays + sum(graphs.eager_runs.values())


async def _in_random_batches(address, requests, draw, more):
    responses = []
    async with AsyncClient(address) as client:
        while batch := requests[len(responses) :][: draw.randint(1, 32)]:
            responses += await asyncio.gather(*(client.predict(**r, **more) for r in batch))
    return responses
