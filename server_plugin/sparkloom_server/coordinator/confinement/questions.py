"""Answering the shim, which sees what a tenant's SQL asks for."""

from __future__ import annotations

import json

from sparkloom_server.coordinator.confinement.rules import Confinement


def answer(confinement: Confinement, payload: bytes) -> bytes:
    question, *arguments = json.loads(payload)
    return json.dumps(getattr(confinement, question)(*arguments)).encode()
