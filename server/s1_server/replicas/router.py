"""Ray's consistent-hash router, opened to the front. Runs on the front's event loop.

The front asks the ring which replica owns a screen, and then calls that one by name. So it knows
which calls a lost replica takes with it, and it can read each replica's records.
"""

from typing import Any

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from s1_server import replicas as package


class ScreenRouter(ConsistentHashRouter):
    @property
    def names(self) -> set[str]:
        return {replica.unique_id for replica in self.curr_replicas}

    def owners(self, key: str) -> list[str]:
        """The replica that the key belongs to, and then the next few on the ring."""
        ranked = self._lookup_ranked_replicas(key)
        return [replica.unique_id for replica in ranked if replica in self.curr_replicas]

    async def choose_replicas(self, candidate_replicas: list, pending_request: Any = None) -> list:
        """A call's session id names its replica. If that is gone, any other says so."""
        others = await super().choose_replicas(candidate_replicas, pending_request)
        name = pending_request and pending_request.metadata.session_id
        named = [replica for replica in candidate_replicas if replica.replica_id.unique_id == name]
        return [named] if named else others

    def update_replicas(self, replicas: list) -> None:
        super().update_replicas(replicas)
        self._report()

    def on_replica_actor_died(self, replica_id: Any) -> None:
        super().on_replica_actor_died(replica_id)
        self._report()

    def _report(self) -> None:
        for listener in package.router_listeners:
            listener(self)
