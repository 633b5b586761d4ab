"""Choosing records, and what happens to subscribers that are slow, many or gone."""

import asyncio
import gc
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from s1.v1 import decision_pb2 as pb
from s1.v1.decision_pb2 import StreamRecordsRequest
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_client import AsyncClient, Capture, Client, GapReason, RecordKind, Rows, to_numpy
from s1_engine import Settings
from s1_engine.observing import selections
from s1_engine.observing.batches import RecordBatch
from s1_engine.observing.subscribers import Subscriber
from s1_kernels import ops
from s1_server import LocalServer
from support import checkpoints
from support.records import (
    EVERYTHING,
    assert_numbered,
    kind,
    of_kind,
    subscribed,
    through_decisions,
    through_sequence,
)
from support.samples import QUESTIONS, TREE, question, serve, tree
from support.waiting import PATIENCE, blocked, until

ONE = QUESTIONS[:1]
ROW_BYTES = 88 * 4


def captured_bytes(client):
    return client.server_info().telemetry.captured_bytes


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code().name, raised.value.details()


def test_no_kinds_means_steps_and_decisions(client):
    with subscribed(client) as stream:
        response = client.predict(ONE, text=TREE, capture=Capture())
        for records in (through_decisions(stream), response.records):
            assert [(kind(r), r.sequence) for r in records] == [("step", 1), ("decision", 2)]
    assert not client.predict(ONE, text=TREE).records


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ({"kinds": [99]}, "kinds: 99 is not a kind"),
        ({"kinds": ["step", 0]}, "kinds: 0 is not a kind"),
        ({"layers": [0, 5]}, "layers: there is no layer 5; this model has 0 to 4"),
        ({"layers": [-1]}, "layers: there is no layer -1"),
        ({"rows": 9}, "rows: 9 is not a choice"),
    ],
    ids=str,
)
def test_an_unknown_kind_layer_or_choice_of_rows_is_refused(client, choice, cause):
    code, message = refusal(client.stream_records, **choice)
    assert code == "INVALID_ARGUMENT" and message.startswith(cause)
    code, message = refusal(client.predict, ONE, text=TREE, capture=choice)
    assert code == "INVALID_ARGUMENT" and message.startswith(f"capture.{cause}")


@pytest.mark.parametrize("rate", [0, -1, 1.01, float("nan")])
def test_a_sample_rate_out_of_range_is_refused(client, rate):
    code, message = refusal(client.stream_records, sample_rate=rate)
    assert code == "INVALID_ARGUMENT" and message.startswith("sample_rate")


def test_the_client_takes_enums_names_and_short_names(client):
    spellings = [
        Capture(kinds=[RecordKind.RECORD_KIND_LAYER_STATS], rows=Rows.ROWS_ALL),
        {"kinds": ["RECORD_KIND_LAYER_STATS"], "rows": "ROWS_ALL"},
        {"kinds": "layer_stats", "rows": "all", "layers": range(5)},
    ]
    assert [len(client.predict(ONE, text=TREE, capture=c).records) for c in spellings] == [10] * 3
    with pytest.raises(ValueError, match="'lens' is not one of step, decision"):
        client.stream_records("lens")


def test_each_subscriber_has_its_own_filters(client):
    with (
        subscribed(client, ["decision", "hidden_state"], layers=[1, 2, 2]) as first,
        subscribed(client, ["decision", "hidden_state"], layers=[3, 2]) as second,
        subscribed(client, ["decision", "logit_lens"], layers=[0], request_id_prefix="b") as third,
    ):
        for name in ("ab", "ba"):
            client.predict(ONE, text=TREE, request_id=name)
        seen = [through_decisions(*read) for read in ((first, 2), (second, 2), (third, 1))]
    for records in seen:
        assert_numbered(records)
    assert [
        [(r.request_id, kind(r), r.layer) for r in records if r.HasField("layer")]
        for records in seen
    ] == [
        [(name, "hidden_state", layer) for name in ("ab", "ba") for layer in (1, 2)],
        [(name, "hidden_state", layer) for name in ("ab", "ba") for layer in (2, 3)],
        [("ba", "logit_lens", 0)],
    ]


def test_a_sample_is_of_whole_requests(client):
    with subscribed(client, sample_rate=0.3) as sampled:
        for _ in range(100):
            client.predict(ONE, text="x")
        records = []
        with ThreadPoolExecutor(1) as pool:
            is_early = lambda record: record.request_id != "late"  # noqa: E731
            reading = pool.submit(records.extend, itertools.takewhile(is_early, sampled))
            until(lambda: client.predict(ONE, text="x", request_id="late") and reading.done())
    by_request = Counter(record.request_id for record in records)
    assert set(by_request.values()) == {2} and 6 <= len(by_request) <= 58  # Six deviations.


def test_only_what_someone_asked_for_is_captured(tiny):
    with serve(tiny, modality="text") as client:
        rows = client.predict(ONE, text=TREE).usage.computed_tokens
        with subscribed(client, EVERYTHING, request_id_prefix="other"):
            client.predict(ONE, text=TREE)
        info = client.server_info().telemetry
        assert (info.enabled, info.ring_bytes, info.captured_bytes) == (True, 0, 0)
        with (
            subscribed(client, "hidden_state", layers=[0, 1]),
            subscribed(client, "hidden_state", layers=[1, 2]),
            subscribed(client, "hidden_state", layers=[3], rows="all"),
            subscribed(client, "layer_stats", layers=[4], rows="all"),
        ):
            client.predict(ONE, text=TREE)
        expected = 3 * ROW_BYTES + rows * ROW_BYTES + rows * 12
        assert captured_bytes(client) == expected
        until(lambda: not client.server_info().telemetry.subscribers)
        client.predict(ONE, text=TREE)
        info = client.server_info().telemetry
        assert (info.ring_bytes, info.captured_bytes) == (256 << 20, expected)


def test_no_telemetry_turns_everything_off(tiny):
    with serve(tiny, modality="text", telemetry=False) as client:
        off = "FAILED_PRECONDITION", "this server was started with --no-telemetry"
        assert refusal(client.stream_records) == off
        assert refusal(client.predict, ONE, text=TREE, capture={}) == off
        assert client.predict(ONE, text=TREE).answers
        assert not client.server_info().telemetry.enabled


@pytest.mark.slow
def test_the_largest_record_reaches_a_default_client_in_parts(tmp_path):
    config = checkpoints.tiny_config(hidden_size=528, layer_types=[checkpoints.FULL])
    base, _ = checkpoints.write(tmp_path, config)
    choice = {"kinds": [RecordKind.RECORD_KIND_HIDDEN_STATE], "rows": Rows.ROWS_ALL}

    async def joined_by_the_async_client():
        async with (
            AsyncClient(server.address) as other,
            await other.stream_records(**choice) as stream,
        ):
            await other.predict(ONE, text=tree(4200), request_id="r" * 256)
            return await anext(stream)

    with (
        LocalServer(
            Settings(model=str(base), format="cua", modality="text", device="cpu")
        ) as server,
        Client(server.address) as client,
        grpc.insecure_channel(server.address) as channel,
        subscribed(client, **choice) as stream,
    ):
        raw = DecisionServiceStub(channel).StreamRecords(StreamRecordsRequest(**choice))
        raw.initial_metadata()
        wholes = [asyncio.run(joined_by_the_async_client()), next(stream)]
        records = (record for message in raw for record in message.records)
        parts = [r.tensor for r in itertools.takewhile(lambda r: r.sequence == 1, records)]
    total = 4096 * 528 * 4
    assert total > 8 << 20 and {part.total_bytes for part in parts} == {total}
    sizes = [len(part.data) for part in parts]
    assert [part.offset for part in parts] == list(itertools.accumulate(sizes[:-1], initial=0))
    expected = np.frombuffer(b"".join(part.data for part in parts), "<f4").reshape(4096, 528)
    assert all(np.array_equal(to_numpy(whole.tensor), expected) for whole in wholes)
    with pytest.raises(ValueError, match="one part of a split tensor"):
        to_numpy(parts[0])


def test_a_capture_must_fit_a_default_client(client):
    def ask(digits):
        capture = {"kinds": EVERYTHING, "rows": "all"}
        return client.predict(ONE, text=tree(digits), capture=capture)

    assert 3.8 * 2**20 < ask(2250).ByteSize() <= 4 << 20
    code, message = refusal(ask, 2400)
    assert code == "INVALID_ARGUMENT"
    assert message.startswith("capture: ") and "4194304" in message and "StreamRecords" in message


@pytest.mark.parametrize("id_length", [1, 128])
def test_a_captures_size_is_never_underestimated(client, monkeypatch, id_length):
    estimates, estimate = [], selections.most_response_bytes
    monkeypatch.setattr(
        selections, "most_response_bytes", lambda *a: estimates.append(estimate(*a)) or 0
    )
    questions = [question(str(n % 20), *"ABCDEFGH", id=f"{n:é>{id_length}}") for n in range(40)]
    for option in questions[0].options:
        option.id *= id_length
    for kinds in (["step"], ["decision"], ["layer_stats"], ["logit_lens"], ["hidden_state"]):
        capture = {"kinds": kinds, "rows": "all", "layers": [4]}
        response = client.predict(questions, text="x", request_id="r" * id_length, capture=capture)
        assert response.ByteSize() <= estimates.pop()


def test_a_subscriber_that_never_reads_costs_nothing_more_and_learns_what_it_missed(tiny):
    choice = {"kinds": ["hidden_state", "decision"], "rows": "all"}
    with (
        serve(tiny, modality="text", telemetry_queue_mib=4) as client,
        subscribed(client, **choice) as stalled,
    ):
        captured = []
        while len(captured) < 8 or captured[-8] < captured[-1]:  # Until gRPC's buffers are full.
            client.predict(ONE, text=tree(1000), request_id=str(len(captured)))
            info = client.server_info().telemetry
            assert info.queued_bytes <= 4 << 20 and len(captured) < 200
            captured.append(info.captured_bytes)
        with subscribed(client, ["logit_lens", "decision"]) as other:
            client.predict(ONE, text=tree(1000))
            assert len(through_decisions(other)) == 6
        requests = len(captured) + 1
        records = through_sequence(stalled, 11 * requests)
        client.predict(ONE, text=tree(1000))
        after = through_decisions(stalled)
    assert_numbered(records + after)
    assert not of_kind(after, "gap") and len(after) == 11
    gaps = [record.gap for record in of_kind(records, "gap")]
    assert {reason for gap in gaps for reason in gap.reasons} == {GapReason.GAP_REASON_QUEUE_FULL}
    missed = sum((Counter(gap.missed_by_kind) for gap in gaps), Counter())
    came = Counter(kind(record) for record in records if kind(record) != "gap")
    assert came + missed == {"hidden_state": 10 * requests, "decision": requests}
    assert missed["hidden_state"] >= 80
    steps_missed = {step for gap in gaps for step in range(gap.first_step, gap.last_step + 1)}
    steps_seen = {record.step for record in of_kind(records, "hidden_state")}
    assert sorted([*steps_missed, *steps_seen]) == list(range(1, requests + 1))


def test_a_long_run_of_missed_records_takes_one_entry_in_the_queue():
    async def miss():
        subscriber = Subscriber(selection=None, max_bytes=10, totals=pb.TelemetryInfo())
        for step in range(1, 1001):
            assert not subscriber.admits(
                RecordBatch(pb.Record(kind=pb.RECORD_KIND_STEP, step=step), 11)
            )
        await subscriber.collect((response := pb.PredictResponse()).records.add)
        return response.records

    [record] = asyncio.run(miss())
    assert record.gap == pb.Gap(
        missed=1000,
        missed_by_kind={"step": 1000},
        first_step=1,
        last_step=1000,
        reasons=[pb.GAP_REASON_QUEUE_FULL],
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_the_ring_cannot_hold_is_a_gap_for_subscribers_but_never_for_a_capture(tiny, device):
    greedy = {"kinds": ["decision", "hidden_state", "logit_lens"], "rows": "all"}
    settings = {"modality": "text", "device": device, "dtype": "float32", "graph_max_tokens": 1024}

    def bodies(records):
        return {
            (kind(r), r.layer, r.token_start): (r.tensor.data, dict(r.logit_lens.probabilities))
            for r in records[:-1]
        }

    with serve(tiny, **settings) as client:
        expected = client.predict(ONE, text=tree(700), capture=greedy).records
    with serve(tiny, telemetry_ring_mib=1, **settings) as client:
        with subscribed(client, **greedy) as large:
            with subscribed(client, greedy["kinds"]) as modest:
                client.predict(ONE, text=tree(800))
                assert not of_kind(through_decisions(modest), "gap")
            records = through_decisions(large)
        until(lambda: not client.server_info().telemetry.subscribers)
        assert bodies(client.predict(ONE, text=tree(700), capture=greedy).records) == bodies(
            expected
        )
    assert_numbered(records)
    gaps, came = [r.gap for r in of_kind(records, "gap")], of_kind(records, "hidden_state")
    assert {tuple(gap.reasons) for gap in gaps} == {(GapReason.GAP_REASON_RING_FULL,)}
    assert [record.layer for record in came] == [0, 0, 1, 1, 2, 2]  # As many as fit.
    assert sum(gap.missed for gap in gaps) == 4


def test_1000_subscribe_and_cancel_cycles_leave_no_subscriber(client):
    for cycle in range(1000):
        with client.stream_records(EVERYTHING):
            if cycle % 100 == 0:
                client.predict(ONE, text=TREE)
    until(lambda: client.server_info().telemetry.subscribers == 0)
    gc.collect()
    assert not any(type(o) is Subscriber for o in gc.get_objects())


def test_a_subscriber_that_hangs_up_in_mid_write_is_not_logged_as_a_fault(client, address, caplog):
    for _ in range(5):
        with Client(address) as other, subscribed(other, "hidden_state", rows="all") as stream:
            for _ in range(4):
                client.predict(ONE, text=tree(1500))
            next(stream)
        until(lambda: client.server_info().telemetry.subscribers == 0)
    assert caplog.text == ""


def test_many_subscribers_get_the_same_records_from_one_tap(client):
    streams = [client.stream_records(EVERYTHING, timeout=PATIENCE) for _ in range(50)]
    before = captured_bytes(client)
    client.predict(ONE, text=TREE)
    assert captured_bytes(client) - before == 5 * (ROW_BYTES + 12 + 26 * 4)
    first, *others = map(through_decisions, streams)
    assert len(first) == 17 and all(records == first for records in others)
    for stream in streams:
        stream.close()
        assert list(stream) == []


def test_a_subscriber_that_leaves_in_mid_step_harms_no_other(client, monkeypatch):
    entered, release = blocked(monkeypatch, ops, "head_logits")
    with subscribed(client, EVERYTHING) as staying, ThreadPoolExecutor() as pool:
        with subscribed(client, EVERYTHING, rows="all"):
            call = pool.submit(client.predict, ONE, text=TREE)
            assert entered.wait(PATIENCE)
        until(lambda: client.server_info().telemetry.subscribers == 1)
        release.set()
        assert call.result().answers and len(through_decisions(staying)) == 17
        client.predict(ONE, text=TREE)
        assert len(through_decisions(staying)) == 17


def test_a_stream_that_is_dropped_unsubscribes(client):
    gc.disable()
    try:
        stream = client.stream_records("logit_lens", layers=4)
        client.predict(ONE, text=TREE)
        assert next(stream).layer == 4
        del stream
        until(lambda: client.server_info().telemetry.subscribers == 0)
    finally:
        gc.enable()


def test_the_async_client(address):
    async def watch():
        async with AsyncClient(address) as client:
            with pytest.raises(grpc.RpcError, match="no layer 9"):
                await client.stream_records(layers=[9])
            async with await client.stream_records("hidden_state", layers=[4]) as stream:
                with pytest.raises(TimeoutError):  # Giving up on one read loses nothing.
                    await asyncio.wait_for(anext(stream), 0.05)
                response = await client.predict(ONE, text=TREE, capture={"kinds": "hidden_state"})
                records = []
                async for record in stream:
                    records.append(record)
                    asyncio.get_running_loop().call_later(0.05, stream.close)
            return records, response.records

    [streamed], captured = asyncio.run(watch())
    assert to_numpy(streamed.tensor).shape == (1, 88)
    assert streamed.tensor == captured[4].tensor
