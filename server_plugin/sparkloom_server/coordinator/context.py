from __future__ import annotations

from dataclasses import dataclass

from sparkloom_server.config import Config
from sparkloom_server.coordinator.cluster import Cluster
from sparkloom_server.coordinator.space import Spaces
from sparkloom_server.coordinator.spark import Sessions
from sparkloom_server.executor.site import Site
from sparkloom_server.store.store import Store


@dataclass(frozen=True)
class Context:
    """What all parts of the coordinator work with."""

    config: Config
    cluster: Cluster
    site: Site
    sessions: Sessions
    spaces: Spaces

    @property
    def store(self) -> Store:
        return self.site.store
