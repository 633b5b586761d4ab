"""`s1 serve --replicas`, on a real Ray. The tests of one frontend leave it as they found it."""

import contextlib
import dataclasses
import ipaddress
import itertools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import grpc
import numpy as np
import psutil
import pytest
from google.rpc.error_details_pb2 import BadRequest, RetryInfo

from s1.v1.decision_pb2 import Calibration, StreamRecordsRequest
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_client import Client, GapReason, to_numpy
from s1_engine.loading.calibration import write_calibration
from s1_engine.scheduler.shapes import STEP_ROWS
from s1_server import LocalServer
from support.calls import NOT_SERVING, SERVING, detail, health, refused
from support.http_calls import Scrape, ask, body, fetch
from support.processes import launched, running
from support.records import of_kind, subscribed, through_decisions, through_sequence
from support.samples import QUESTIONS, TREE, launches, logits, noise, png, serve, tree
from support.waiting import PATIENCE, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("ray") and not os.getenv("CI"), reason="needs the ray extra"),
]

ONE, TOKEN, Code = QUESTIONS[:1], "agent-7c1", grpc.StatusCode
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "S1_PREDICT_TOKENS": TOKEN, "S1_WATCH_TOKENS": TOKEN}


@pytest.fixture(scope="module")
def settings(tiny, tmp_path_factory):
    with serve(tiny) as client:
        base, path = client.server_info().fingerprint, tmp_path_factory.mktemp("fit") / "a.json"
    write_calibration(path, Calibration(base_fingerprint=base, temperatures={"choice": 2}))
    limits = {"cache_mib": 64, "telemetry_queue_mib": 8, "max_subscribers": 2}
    relative = os.path.relpath(path)  # A replica has another working directory.
    return dataclasses.replace(tiny, record_inputs=True, calibration=relative, **limits)


@pytest.fixture(scope="module")
def frontend(settings):
    flags, own_group = ("--replicas=2", "--http-port=0"), "import os; os.setpgrp()"
    with running(settings, *flags, prelude=own_group, **ENVIRONMENT) as process:
        yield process


@pytest.fixture(scope="module")
def client(frontend):
    with Client(frontend.address, token=TOKEN) as client:
        yield client


@pytest.fixture(scope="module")
def single(settings):
    with LocalServer(settings) as server, Client(server.address) as client:
        yield client


def family_of(ancestor):
    return psutil.Process(ancestor.pid).children(recursive=True)


def replica_processes(ancestor):
    family = family_of(ancestor)
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process for process in family if process.name().startswith("ray::ServeRepli")]
    return replica_processes(ancestor)


def assert_close(ours, theirs):
    for mine, other in zip(logits(ours), logits(theirs), strict=True):
        assert mine == pytest.approx(other, abs=1e-5)


def ask_until_both_answer(client, prefix, **fields):
    responses = []
    while len({response.replica for response in responses}) < 2:
        name = f"{prefix}{len(responses)}"
        responses.append(client.predict(ONE, text=name, request_id=name, **fields))
        assert len(responses) < 50
    return responses


def assert_numbered(records):
    """A lost replica's gap stands for an unknown number of records, and uses up none."""
    counts = (record.gap.missed if record.HasField("gap") else 1 for record in records[:-1])
    assert [r.sequence for r in records] == list(itertools.accumulate(counts, initial=1))


def test_answers_equal_a_single_servers(frontend, client, single):
    screens = [
        *({"text": tree(size)} for size in range(20, 30)),
        {"image": png(90, 70)},
        {"image": np.asarray(noise(70, 90))},
        {"text": tree(900), "page_budget": 6, "dense_questions": True},
    ]
    for screen in screens:
        ours, theirs = (each.predict(QUESTIONS, **screen) for each in (client, single))
        assert_close(ours, theirs)
        for field in ("model", "usage", "image_seen", "sparse_attention"):
            assert getattr(ours, field) == getattr(theirs, field)
    over_http = ask(frontend.http_url, body(), token=TOKEN).json["answers"][ONE[0].id]
    expected = dict(single.predict(ONE, text=TREE).answers[0].probabilities)
    assert over_http["probabilities"] == pytest.approx(expected, abs=1e-5)


def test_a_capture_comes_back_marked(client, single):
    capture = {"kinds": ["hidden_state"], "layers": [1]}
    ours, theirs = (each.predict(ONE, text=TREE, capture=capture) for each in (client, single))
    [record], [expected] = ours.records, theirs.records
    assert record.replica == ours.replica != "" == theirs.replica == expected.replica
    assert to_numpy(record.tensor) == pytest.approx(to_numpy(expected.tensor), abs=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda c: c.predict([], text=TREE),
        lambda c: c.predict(ONE * 2, text=TREE),
        lambda c: c.predict(ONE, image=png(90, 70)[:500]),
        lambda c: c.predict(ONE, image=b"\0" * (10 << 20)),  # Past Ray's own default bound.
        lambda c: c.predict(ONE, image=b"\0" * (33 << 20)),
        lambda c: c.predict(ONE, text="x" * (2 << 20)),
        lambda c: c.predict(ONE, text=TREE, capture={"layers": [99]}),
        lambda c: c.stream_records(layers=[99]),
        lambda c: c.stream_records(sample_rate=2),
    ],
)
def test_errors_keep_their_status_message_and_details(client, single, call):
    ours, theirs = refused(call, client), refused(call, single)
    assert (ours.code(), ours.details()) == (theirs.code(), theirs.details())
    assert detail(ours, BadRequest) == detail(theirs, BadRequest)


def test_tokens_health_and_the_subscribers_limit_hold(frontend, client):
    with Client(frontend.address) as stranger, grpc.insecure_channel(frontend.address) as channel:
        assert refused(stranger.predict, ONE, text=TREE).code() == Code.UNAUTHENTICATED
        assert health(channel) == SERVING
    with subscribed(client), subscribed(client):
        assert refused(client.stream_records).code() == Code.RESOURCE_EXHAUSTED
        assert client.server_info().telemetry.subscribers == 2
    until(lambda: client.server_info().telemetry.subscribers == 0)


def test_a_repeated_screen_goes_to_the_replica_that_holds_it(frontend, client):
    before = client.server_info().cache
    firsts = ask_until_both_answer(client, "seen")
    screens = [{"text": first.request_id} for first in firsts]
    for seed in range(1, 7):
        screens.append({"image": png(64, 64, seed)})
        firsts.append(client.predict(ONE, **screens[-1]))
    for screen, first in zip(screens, firsts, strict=True):
        again = client.predict(ONE, **screen)
        assert again.replica == first.replica
        assert again.usage.computed_tokens < first.usage.computed_tokens
    assert ask(frontend.http_url, body("seen0"), token=TOKEN).status == 200

    info, scraped = client.server_info(), Scrape(frontend.http_url, token=TOKEN)
    assert info.cache.hits - before.hits == len(screens) + 1
    assert info.cache.misses - before.misses == len(screens)
    assert set(info.replicas) == {first.replica for first in firsts}
    for name, own in info.replicas.items():
        assert scraped("s1_cache_hits_total", replica=name) == own.cache.hits > 0


def test_one_stream_sees_both_replicas(client):
    with subscribed(client, ["decision", "logit_lens"], layers=[0]) as stream:
        responses = ask_until_both_answer(client, "watched")
        records = through_decisions(stream, len(responses))
    assert_numbered(records)
    expected = sorted((response.request_id, response.replica) for response in responses)
    for kind in ("decision", "logit_lens"):
        assert sorted((r.request_id, r.replica) for r in of_kind(records, kind)) == expected


def ends_at_a_part(message):
    """Or a replica would find no place to cut its stream, and hold all of it."""
    assert not any(record.tensor.offset for record in message.records[:-1])
    return message


def test_a_large_request_is_recorded_whole_with_its_tags_and_calibration(client, single):
    pixels, info = np.asarray(noise(1200, 1000)), client.server_info()
    with subscribed(client, ["request", "decision"]) as stream:
        client.predict(ONE, image=pixels, tags={"episode": "7"})
        asked, decision = through_decisions(stream)
    assert asked.request.images[0].data == pixels.tobytes() and asked.replica == decision.replica
    assert (asked.sequence, decision.sequence, decision.tags) == (1, 2, {"episode": "7"})
    assert asked.fingerprint == single.server_info().fingerprint
    assert info.telemetry.record_inputs and info.calibration.temperatures == {"choice": 2}


def test_split_tensors_stay_whole_and_a_slow_subscriber_is_told_what_it_missed(frontend, client):
    channel = grpc.insecure_channel(frontend.address, [("grpc.http2.bdp_probe", 0)])
    wanted = StreamRecordsRequest(kinds=["RECORD_KIND_HIDDEN_STATE"], rows="ROWS_ALL")
    metadata = [("authorization", f"Bearer {TOKEN}")]
    with channel, subscribed(client, "hidden_state", rows="all", layers=[0]) as brisk:
        slow = DecisionServiceStub(channel).StreamRecords(wanted, PATIENCE * 5, metadata)
        slow.initial_metadata()
        count = 0
        with ThreadPoolExecutor() as pool:
            while not client.server_info().telemetry.missed_records["queue_full"]:
                texts = [tree(2000 + count), tree(2001 + count)]
                list(pool.map(lambda text: client.predict(ONE, text=text), texts))
                count += 2
                assert count < 40
                for record in itertools.islice(brisk, 4):  # A screen and a question of each.
                    assert to_numpy(record.tensor).shape[0] == record.token_end - record.token_start
        total = 2 * count * len(client.server_info().layer_types)
        parts = (record for message in map(ends_at_a_part, slow) for record in message.records)
        records = through_sequence((part for part in parts if not part.tensor.offset), total)
    assert_numbered(records)
    assert any(len(record.tensor.data) < record.tensor.total_bytes for record in records)
    gaps = of_kind(records, "gap")
    assert gaps and all(gap.gap.reasons == [GapReason.GAP_REASON_QUEUE_FULL] for gap in gaps)
    until(lambda: client.server_info().telemetry.subscribers == 0)


def test_a_cancelled_call_is_dropped_by_its_replica(frontend, client):
    def rows():
        return Scrape(frontend.http_url, token=TOKEN)("s1_step_rows_sum")

    before, text = rows(), tree(3 * STEP_ROWS)
    with ThreadPoolExecutor() as pool, Client(frontend.address, token=TOKEN) as leaving:
        call = pool.submit(leaving.predict, ONE, text=text)
        until(lambda: rows() > before)
        leaving.close()
        assert call.exception().code() == Code.CANCELLED
    # Had the first gone on, it would have computed the text for this one too.
    assert client.predict(ONE, text=text).usage.computed_tokens > STEP_ROWS


def test_killing_a_replica_under_load_loses_no_request_and_shows_as_a_gap(frontend, client, single):
    expected = {size: single.predict(ONE, text=tree(size)) for size in range(100, 120)}
    stop, answered = threading.Event(), []

    def load(worker):
        for turn, size in enumerate(itertools.cycle(expected)):
            response = client.predict(ONE, text=tree(size), request_id=f"{worker}-{turn}")
            assert_close(response, expected[size])
            answered.append(response)
            if stop.wait(0 if len(answered) < 200 else 0.3):  # Leaves the new replica a core.
                return

    originals = set(client.server_info().replicas)
    with subscribed(client, "decision") as stream, ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(load, worker) for worker in range(8)]
        records = []
        try:
            until(lambda: len(answered) > 40)
            # Those answers are about a few states, which one replica may own by chance.
            while {record.replica for record in records} != originals:
                records.append(next(stream))
            victim = replica_processes(frontend)[0]
            victim.suspend()  # So that it surely dies with requests in flight.
            until(lambda: Scrape(frontend.http_url, token=TOKEN)("s1_queue_requests") == 8)
            victim.kill()
            until(lambda: answered[-1].replica not in originals or any(w.done() for w in workers))
        finally:
            stop.set()
        for worker in workers:
            worker.result()
        [lost] = originals - set(client.server_info().replicas)

        def surviving(messages):
            return {each.request_id for each in messages if each.replica != lost}

        while surviving(answered) - surviving(records) or not of_kind(records, "gap"):
            records.append(next(stream))
    assert_numbered(records)
    for gap in of_kind(records, "gap"):
        assert (gap.replica, gap.gap.reasons) == (lost, [GapReason.GAP_REASON_REPLICA_LOST])
    assert len({record.replica for record in of_kind(records, "decision")}) == 3
    assert f"replica {lost} is lost" in frontend.log()
    assert Scrape(frontend.http_url, token=TOKEN)("s1_replicas_lost_total") == 1


def test_ray_runs_without_the_process_that_asks_cloud_metadata_addresses(frontend):
    lines = [" ".join(own.cmdline()) for own in family_of(frontend) if is_alive(own)]
    assert any("gcs_server" in line for line in lines)
    assert not any("dashboard.py" in line for line in lines)


def test_our_own_ray_listens_on_loopback_only(frontend):
    """One of the replicas was started in place of another, by now."""
    hosts = set()
    for process in (psutil.Process(frontend.pid), *family_of(frontend)):
        with contextlib.suppress(psutil.NoSuchProcess):
            listening = (c for c in process.net_connections() if c.status == psutil.CONN_LISTEN)
            hosts |= {(process.name(), c.laddr.ip.removeprefix("::ffff:")) for c in listening}
    for name in ("gcs_server", "raylet", "ray::ServeRepli"):
        assert any(own.startswith(name) for own, _ in hosts)
    assert {(name, ip) for name, ip in hosts if not ipaddress.ip_address(ip).is_loopback} == set()


def test_sigterm_to_the_process_group_finishes_the_requests_and_ends_all(frontend, client):
    """The frontend's last test."""
    family = family_of(frontend)
    with subscribed(client, "decision") as stream, ThreadPoolExecutor() as pool:
        responses = ask_until_both_answer(client, "last")
        for replica in (replicas := replica_processes(frontend)):
            replica.suspend()
        held = pool.submit(client.predict, ONE, text=TREE)
        until(lambda: Scrape(frontend.http_url, token=TOKEN)("s1_queue_bytes"))
        os.killpg(frontend.pid, signal.SIGTERM)
        until(lambda: fetch(f"{frontend.http_url}/health").status == 503)
        for replica in replicas:
            replica.resume()
        responses.append(held.result())
        assert sorted(r.request_id for r in stream) == sorted(r.request_id for r in responses)
    assert frontend.wait(PATIENCE) == 0
    until(lambda: not any(map(is_alive, family)))
    assert TOKEN not in frontend.log() and "Traceback" not in frontend.log()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_the_server_ends_when_its_own_ray_breaks_down(settings):
    with running(settings, "--replicas=1", OMP_NUM_THREADS="1") as process:
        family = family_of(process)
        next(own for own in family if own.name() == "raylet").kill()
        assert process.wait(PATIENCE) == 1
        assert "s1 serve: Ray has broken down" in process.log().splitlines()
    until(lambda: not any(map(is_alive, family)))


@pytest.fixture(scope="module")
def cluster():
    """A Ray that was there before us, and that outlives us."""
    command = [sys.executable, "-P", "-m", "s1_server.replicas.head"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as head:
        head.flags = "--replicas=1", f"--ray-address={head.stdout.readline().strip()}"
        yield head


def test_on_a_cluster_an_outage_is_told_and_outlasted_and_nothing_is_left(cluster, settings):
    with (
        running(settings, *cluster.flags, "--http-port=0", OMP_NUM_THREADS="1") as process,
        Client(process.address) as patient,
        Client(process.address, retry=False) as hasty,
        grpc.insecure_channel(process.address) as channel,
    ):
        before = patient.predict(ONE, text=TREE)
        [replica] = replica_processes(cluster)
        replica.kill()
        until(lambda: health(channel) == NOT_SERVING)
        assert fetch(f"{process.http_url}/health").status == 503
        error = refused(hasty.predict, ONE, text=TREE)
        assert error.code() == Code.UNAVAILABLE and detail(error, RetryInfo)
        after = patient.predict(ONE, text=TREE, timeout=2 * PATIENCE)
        assert after.replica != before.replica and health(channel) == SERVING
        assert_close(after, before)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    until(lambda: not replica_processes(cluster))
    assert cluster.poll() is None


def test_a_replica_that_cannot_load_ends_the_command_with_its_cause(cluster, settings):
    with launched(dataclasses.replace(settings, model="./none"), *cluster.flags) as process:
        assert process.wait(2 * PATIENCE) == 1
        assert process.log().splitlines()[-1] == "s1 serve: ./none is not a folder"
    until(lambda: not replica_processes(cluster))


def test_a_signal_while_replicas_start_leaves_none_on_the_cluster(cluster, settings):
    with launched(settings, *cluster.flags) as process:
        until(lambda: replica_processes(cluster))
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0
    until(lambda: not replica_processes(cluster))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ray-address auto", "need --replicas"),
        ("--replicas 2 --gpus-per-replica 2", "at most 1"),
        ("--replicas 2 --device cuda:1", "Ray gives each its card"),
        ("--replicas 2 --device cpu --gpus-per-replica 0.5", "does not go with"),
        ("--replicas 2 --ray-address ray://127.0.0.1:1", "not Ray Client"),
        ("--replicas 99 --device cuda", "too few GPUs"),
    ],
)
def test_a_placement_that_cannot_work_is_named(flags, cause):
    command = [sys.executable, "-P", "-m", "s1_server", "serve", "--port=0", *flags.split()]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1 and cause in ended.stderr.splitlines()[-1]


@pytest.mark.gpu
def test_replicas_on_a_gpu_give_a_single_servers_bits(settings):
    settings = dataclasses.replace(settings, device="cuda", modality="text", graph_max_tokens=256)
    with (
        running(settings, "--replicas=2", "--gpus-per-replica=0.5") as process,
        Client(process.address) as client,
        LocalServer(settings) as server,
        Client(server.address) as single,
    ):
        for response in ask_until_both_answer(client, "gpu"):
            assert launches(response) == ["whole"]
            assert logits(response) == logits(single.predict(ONE, text=response.request_id))
