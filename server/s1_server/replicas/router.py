"""Exposes Ray's consistent-hash router to the frontend, on whose event loop it runs.

The frontend asks the ring which replica owns a screen, and then calls that replica by name. It
therefore knows which calls a lost replica takes with it, and can read each replica's records.
"""

from typing import Any

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from s1_server import replicas as package


class ReplicaRouter(ConsistentHashRouter):
    @property
    def names(self) -> set[str]:
        return {replica.unique_id for replica in self.curr_replicas}

    def owners(self, key: str) -> list[str]:
        """Lists the replica that owns the key, and then the next few on the ring."""
        ranked = self._lookup_ranked_replicas(key)
        return [replica.unique_id for replica in ranked if replica in self.curr_replicas]

    async def choose_replicas(self, candidate_replicas: list, pending_request: Any = None) -> list:
        """Picks the replica that the session id names. Any other replies with `ReplicaLost`."""
        others = await super().choose_replicas(candidate_replicas, pending_request)
        name = pending_request and pending_request.metadata.session_id
        named = [replica for replica in candidate_replicas if replica.replica_id.unique_id == name]
        return [named] if named else others

    def update_replicas(self, replicas: list) -> None:
        super().update_replicas(replicas)
        self._notify()

    def on_replica_actor_died(self, replica_id: Any) -> None:
        super().on_replica_actor_died(replica_id)
        self._notify()

    def _notify(self) -> None:
        for listener in package.router_listeners:
            listener(self)
