"""Promise 2 for any decision format, at any size."""

import pytest

from support.records import EVERYTHING, subscribed, through_decisions
from support.samples import launches, serve
from support.waiting import held_engine


def assert_same_however_served(settings, requests, tolerance):
    """Against each request eager, cold and unwatched. A `tolerance` of 0 asks for the same bits."""

    def values(responses):
        answers = [answer for response in responses for answer in response.answers]
        by_option = (answer.probabilities if tolerance else answer.logits for answer in answers)
        return [own[option] for own in by_option for option in sorted(own)]

    with serve(settings, graph=False, telemetry=False) as client:
        eager = values(client.predict(**each, skip_cache=True) for each in requests)
    expected = pytest.approx(eager, abs=tolerance, rel=0)
    with serve(settings) as client:
        cold, cached = ([client.predict(**each) for each in requests] for _ in range(2))
        assert values(cold) == expected and values(cached) == expected
        assert settings.device == "cpu" or "whole" in launches(cold[0])
        assert client.server_info().graphs.gate_failures == 0
        assert cached[-1].usage.computed_tokens < cold[-1].usage.computed_tokens - 100
        with held_engine(client) as send:
            batched = [send(**each, skip_cache=True) for each in requests]
        assert values(call.result() for call in batched) == expected
        singles = (each | {"questions": [q]} for each in requests for q in each["questions"])
        assert values(client.predict(**each) for each in singles) == expected
        with subscribed(client, EVERYTHING) as stream:
            watched = []
            for each in requests:
                watched.append(client.predict(**each, skip_cache=True))
                through_decisions(stream)
        assert values(watched) == expected
