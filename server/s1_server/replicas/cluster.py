"""Starts or joins Ray, deploys the replicas, and takes them down again."""

import asyncio
import dataclasses
import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from s1_engine.errors import LoadError
from s1_engine.loading.files import one_line
from s1_engine.settings import Settings

# Ray reads these when it is imported. They take two thread hops out of a call, and send screens
# over gRPC rather than through the object store, which could spill them to disk.
_RAY_SETTINGS = {
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # The front has applied ours.
}
os.environ |= _RAY_SETTINGS | {"RAY_COLOR_PREFIX": "0"}
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or it remarks on each process that Ray starts.

import ray  # noqa: E402
from ray import serve  # noqa: E402

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Placement(NamedTuple):
    name: str  # Of the Serve application. One that is left over under this name is replaced.
    replicas: int
    gpus_per_replica: float | None
    ray_address: str | None  # None starts a Ray of our own.


class Cluster:
    def __init__(self, settings: Settings, placement: Placement) -> None:
        self._settings, self._placement = settings, placement
        self._is_deployed = False
        # Ray's calls block, and the processes that it starts die with the thread that started them.
        self._thread = ThreadPoolExecutor(1, "s1-ray")

    async def deploy(self) -> Any:
        """Gives the replicas' handle once they are all up."""
        await self._run(self._connect)
        handle = await self._run(self._submit)
        while not await self._run(self._is_running):
            await asyncio.sleep(_POLL_SECONDS)
        return handle

    async def close(self) -> None:
        await self._run(self._leave)

    async def _run(self, function: Callable[[], Any]) -> Any:
        return await asyncio.wrap_future(self._thread.submit(function))

    def _connect(self) -> None:
        address = self._placement.ray_address
        own = {} if address else {"include_dashboard": False}
        try:
            ray.init(address or "local", logging_level=logging.ERROR, **own)
        except Exception as error:
            action = f"join Ray at {address}" if address else "start Ray"
            raise LoadError(f"cannot {action}: {one_line(error)}") from None

    def _submit(self) -> Any:
        from s1_server.replicas.replica import Replica
        from s1_server.replicas.router import ScreenRouter

        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        settings, placement = self._settings, self._placement
        gpus = self._gpus_per_replica()
        deployment = serve.deployment(
            Replica,
            num_replicas=placement.replicas,
            ray_actor_options={
                "num_cpus": 0,
                "num_gpus": gpus,
                "runtime_env": {"env_vars": _RAY_SETTINGS | {"OMP_NUM_THREADS": self._threads()}},
            },
            max_ongoing_requests=2**20,  # The front's queue is the only one.
            request_router_config={"request_router_class": ScreenRouter},
            max_constructor_retry_count=1,
            health_check_period_s=1,
            health_check_timeout_s=10,
            graceful_shutdown_wait_loop_s=0.1,  # By then the front has seen every call out.
            graceful_shutdown_timeout_s=1,
            logging_config=_QUIET,
        )
        model, adapter = _absolute(settings.model), settings.adapter and _absolute(settings.adapter)
        device = "cuda" if gpus else "cpu"
        application = deployment.bind(
            dataclasses.replace(settings, model=model, adapter=adapter, device=device)
        )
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

    def _threads(self) -> str:
        """Ray would give torch one. Each replica gets an even share of the largest machine."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        neighbours = min(
            self._placement.replicas, max(node.get("GPU", 0) for node in nodes) or 2**20
        )
        cores = max(node.get("CPU", 1) for node in nodes)
        return os.environ.get("OMP_NUM_THREADS") or str(max(1, int(cores // neighbours)))

    def _is_running(self) -> bool:
        application = serve.status().applications[self._placement.name]
        if application.status in ("DEPLOY_FAILED", "UNHEALTHY"):
            told = [application.message, *(own.message for own in application.deployments.values())]
            lines = "\n".join(told).strip().splitlines()
            raise LoadError(re.sub(r"^[\w.]*LoadError: ", "", lines[-1]))
        return application.status == "RUNNING"

    def _leave(self) -> None:
        if self._is_deployed and self._placement.ray_address:
            serve.delete(self._placement.name)
            if _is_unused():
                serve.shutdown()  # Or its next user would be left with our settings.
        ray.shutdown()


def _absolute(source: str | Path) -> str | Path:
    """A folder, which a replica would seek in its own working directory, or else a hub id."""
    return Path(source).resolve() if Path(source).is_dir() else source


def _is_unused() -> bool:
    status = serve.status()
    return not (status.applications or status.proxies)
