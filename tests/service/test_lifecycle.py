"""Start-up, health and stopping."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from s1.v1.decision_pb2 import PredictRequest, PredictResponse
from s1_client import AsyncClient, Client
from s1_engine.executor import Executor
from s1_server import LocalServer
from s1_server.commands.flags import flags_for
from s1_server.server import serving
from support.samples import QUESTIONS, tree
from support.waiting import PATIENCE

SERVE = [sys.executable, "-P", "-m", "s1_server", "serve"]


def test_health_says_not_serving_until_the_model_is_loaded(tiny, monkeypatch):
    loaded, start = threading.Event(), Executor.start
    monkeypatch.setattr(Executor, "start", lambda *a: (loaded.wait(60), start(*a)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"

    async def statuses(channel):
        checks = (HealthCheckRequest(service=name) for name in ("", "s1.v1.DecisionService"))
        return {(await HealthStub(channel).Check(c, wait_for_ready=True)).status for c in checks}

    async def while_loading(channel):
        try:
            assert await statuses(channel) == {HealthCheckResponse.NOT_SERVING}
            with pytest.raises(grpc.RpcError, match="still loading"):
                async with AsyncClient(address) as client:
                    await client.predict(QUESTIONS, text="x")
        finally:
            loaded.set()

    async def watch():
        async with grpc.aio.insecure_channel(address) as channel:
            early = asyncio.create_task(while_loading(channel))
            async with serving(tiny, "127.0.0.1", port):
                await early
                assert await statuses(channel) == {HealthCheckResponse.SERVING}

    asyncio.run(watch())


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_second_server_on_a_port_exits_before_it_loads_anything(address, host):
    port = address.rpartition(":")[2]
    second = subprocess.run(
        [*SERVE, "--host", host, "--port", port, "--model", "./none"],
        capture_output=True,
        text=True,
    )
    assert second.returncode == 1
    assert second.stderr.splitlines()[-1].startswith(f"s1 serve: cannot listen on {address}")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_server_cleanly(tiny, number):
    command = [*SERVE, "--port", "0", *flags_for(tiny)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with Client(process.stdout.readline().split()[-1]) as client:
                assert client.predict(QUESTIONS, text="x").answers
        finally:
            process.send_signal(number)
        assert process.wait(60) == 0


def test_stopping_waits_for_a_request_that_is_still_arriving(tiny):
    def slowly():
        time.sleep(3)
        yield PredictRequest(text="x", questions=QUESTIONS).SerializeToString()

    with LocalServer(tiny) as server:
        channel = grpc.insecure_channel(server.address)
        call = channel.stream_unary("/s1.v1.DecisionService/Predict").future(slowly())
        time.sleep(1)  # Nothing tells when the server has the call's headers.
    with channel:
        assert len(PredictResponse.FromString(call.result()).answers) == 3


@contextlib.contextmanager
def held_server(tiny):
    """A server process whose first request waits for a line on its standard input."""
    program = """
import sys
from s1_engine.executor import Executor
from s1_server import cli, server
server._GRACE_SECONDS = 3600  # Longer than any test waits.
run = Executor.run
def held(*arguments):
    Executor.run = run
    print("running", flush=True)
    sys.stdin.readline()
    return run(*arguments)
Executor.run = held
sys.exit(cli.main())
"""
    command = [sys.executable, "-P", "-c", program, "serve", "--port=0", *flags_for(tiny)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process, ThreadPoolExecutor() as pool:
        try:
            address = process.stdout.readline().split()[-1]
            with Client(address) as client, grpc.insecure_channel(address) as channel:
                statuses = HealthStub(channel).Watch(HealthCheckRequest(), timeout=PATIENCE)
                assert next(statuses).status == HealthCheckResponse.SERVING

                def terminate_in_mid_request():
                    call = pool.submit(client.predict, QUESTIONS, text=tree(3000), request_id="r")
                    assert process.stdout.readline() == "running\n"
                    process.terminate()
                    assert [s.status for s in statuses] == [HealthCheckResponse.NOT_SERVING]
                    return call

                yield process, address, terminate_in_mid_request
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("also_one_that_never_reads", [False, True])
def test_sigterm_finishes_the_request_and_ends_the_streams(tiny, also_one_that_never_reads):
    with held_server(tiny) as (process, address, terminate), Client(address) as client:
        stream = client.stream_records(["logit_lens", "decision"], timeout=PATIENCE)
        if also_one_that_never_reads:
            stalled = client.stream_records("hidden_state", rows="all")
        call = terminate()
        print(file=process.stdin, flush=True)
        *lenses, decision = stream
        assert len(lenses) == 15 and decision.decision.answers == call.result().answers
        assert process.wait(PATIENCE) == 0
        if also_one_that_never_reads:
            with contextlib.suppress(grpc.RpcError):  # Unless gRPC buffered it all, it is told.
                assert len(list(stalled)) == 35


@pytest.mark.slow
def test_a_second_signal_does_not_wait_for_open_calls(tiny):
    with held_server(tiny) as (process, _, terminate):
        terminate()
        process.terminate()
        assert process.wait(PATIENCE) == -signal.SIGTERM
