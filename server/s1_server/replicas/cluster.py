"""Starts or joins Ray, deploys the replicas, and takes them down again."""

import asyncio
import dataclasses
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from s1_engine.core.errors import LoadError
from s1_engine.core.files import one_line
from s1_engine.core.settings import Settings

# Ray reads these when it is imported. They take two thread hops out of a call, and send screens
# over gRPC rather than through the object store, which could spill them to disk.
_RAY_SETTINGS = {
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # The frontend applies our limit.
}
os.environ |= _RAY_SETTINGS | {"RAY_COLOR_PREFIX": "0"}
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # gRPC would log each process that Ray forks.

import ray  # noqa: E402
from ray import serve  # noqa: E402

from s1_server.replicas import loopback  # noqa: E402

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Placement(NamedTuple):
    name: str  # This names the Serve application, and replaces a leftover one of the same name.
    replicas: int
    gpus_per_replica: float | None
    ray_address: str | None  # None starts a Ray of our own.


class Cluster:
    def __init__(
        self, settings: Settings, placement: Placement, on_failure: Callable[[str], None]
    ) -> None:
        """`on_failure` is called on the event loop if a Ray of our own breaks down."""
        self._settings, self._placement, self._on_failure = settings, placement, on_failure
        self._loop = asyncio.get_running_loop()
        self._head: subprocess.Popen[str] | None = None
        self._is_deployed = False
        self._thread = ThreadPoolExecutor(1, "s1-ray")  # Ray's calls block.

    async def deploy(self) -> Any:
        """Returns the deployment's handle once every replica is up."""
        await self._run(self._connect)
        handle = await self._run(self._submit)
        while not await self._run(self._is_running):
            await asyncio.sleep(_POLL_SECONDS)
        return handle

    async def close(self) -> None:
        if not (self._head and self._head.poll()):  # Ray would wait a minute for a dead head.
            await self._run(self._disconnect)

    async def _run(self, function: Callable[[], Any]) -> Any:
        return await asyncio.wrap_future(self._thread.submit(function))

    def _connect(self) -> None:
        address, runtime_env = self._placement.ray_address, None
        if not address:
            runtime_env = loopback.confine()
            address = self._start_head()
        try:
            ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
        except Exception as error:
            raise LoadError(f"cannot join Ray at {address}: {one_line(error)}") from None

    def _start_head(self) -> str:
        self._head = head = subprocess.Popen(
            [sys.executable, "-P", "-m", "s1_server.replicas.head"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            env={"PYTHONWARNINGS": "ignore::DeprecationWarning"} | os.environ,  # Ray has many.
        )
        assert head.stdout
        if not (address := head.stdout.readline().strip()):
            raise LoadError(f"Ray ended at start-up, with status {head.wait()}")

        def watch() -> None:
            if head.wait():
                self._loop.call_soon_threadsafe(self._on_failure, "Ray has broken down")

        threading.Thread(target=watch, name="s1-ray-watch", daemon=True).start()
        return address

    def _submit(self) -> Any:
        from s1_server.replicas.replica import Replica
        from s1_server.replicas.router import ReplicaRouter

        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        settings, placement = self._settings, self._placement
        gpus = self._gpus_per_replica()
        deployment = serve.deployment(
            Replica,
            num_replicas=placement.replicas,
            ray_actor_options={
                "num_cpus": 0,
                "num_gpus": gpus,
                "runtime_env": {
                    "env_vars": _RAY_SETTINGS | {"OMP_NUM_THREADS": self._num_threads()}
                },
            },
            max_ongoing_requests=2**20,  # The frontend's queue is the only one.
            request_router_config={"request_router_class": ReplicaRouter},
            max_constructor_retry_count=1,
            health_check_period_s=1,
            health_check_timeout_s=10,
            graceful_shutdown_wait_loop_s=0.1,  # The frontend has already drained its calls.
            graceful_shutdown_timeout_s=1,
            logging_config=_QUIET,
        )
        paths = {name: getattr(settings, name) for name in ("model", "adapter", "calibration")}
        absolute: dict[str, Any] = {name: path and _absolute(path) for name, path in paths.items()}
        device = "cuda" if gpus else "cpu"
        application = deployment.bind(dataclasses.replace(settings, **absolute, device=device))
        if _is_unused():
            serve.start(proxy_location="Disabled", logging_config=_QUIET)
        self._is_deployed = True
        target = serve.RunTarget(application, placement.name, route_prefix=None)
        return serve.run_many([target], wait_for_applications_running=False)[0]

    def _gpus_per_replica(self) -> float:
        placement, device = self._placement, self._settings.device
        present = ray.cluster_resources().get("GPU", 0)
        if device == "cpu" or not (present or device or placement.gpus_per_replica):
            return 0
        each = placement.gpus_per_replica or 1
        if placement.replicas > present * int(1 / each):
            shortage = (
                f"{placement.replicas} replicas of {each:g} GPU each, and Ray has {present:g}"
            )
            if not placement.ray_address:
                raise LoadError(f"too few GPUs: {shortage}")
            logger.warning("waiting for the cluster to grow: %s", shortage)
        return each

    def _num_threads(self) -> str:
        """Shares the largest node's cores evenly. Ray would give each replica one thread."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores, gpus = (max(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
        neighbours = min(self._placement.replicas, gpus or self._placement.replicas)
        return os.environ.get("OMP_NUM_THREADS") or str(max(1, int(cores // neighbours)))

    def _is_running(self) -> bool:
        application = serve.status().applications[self._placement.name]
        if application.status in ("DEPLOY_FAILED", "UNHEALTHY"):
            # Ray reports a failed constructor only as the text of its traceback.
            messages = (each.message for each in (application, *application.deployments.values()))
            cause = "\n".join(messages).strip().splitlines()[-1]
            raise LoadError(cause.removeprefix(f"{LoadError.__module__}.LoadError: "))
        return application.status == "RUNNING"

    def _disconnect(self) -> None:
        if self._is_deployed and self._placement.ray_address:
            serve.delete(self._placement.name)
            if _is_unused():
                serve.shutdown()  # Otherwise Serve's next user would inherit our settings.
        ray.shutdown()
        if self._head and self._head.stdin:
            self._head.stdin.close()
            self._head.wait()


def _absolute(source: str | Path) -> str | Path:
    """Resolves a path, since a replica has another working directory. A hub id is kept."""
    return Path(source).resolve() if Path(source).exists() else source


def _is_unused() -> bool:
    status = serve.status()
    return not (status.applications or status.proxies)
