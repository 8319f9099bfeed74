"""Work as bytes, which a process can hand on without importing torch."""

from __future__ import annotations

from dataclasses import dataclass

from sparkloom_server.inference.loans import Loan


@dataclass(frozen=True)
class PackedWork:
    """What to do with each batch. It rides in a Spark plan."""

    kind: str
    description: bytes
    store_id: str
    # Tells which runner has the model loaded.
    model: str
    has_user_code: bool
    stall_seconds: float
    loan: Loan | None
