"""What an executor's Python has installed, found without importing it."""

from __future__ import annotations

import importlib.metadata
import socket

from sparkloom_server.executor.channel import Channel

PACKAGES = ("torch", "transformers", "safetensors", "peft", "pillow", "pyarrow")


def versions() -> dict[str, str]:
    """Empty for a package that is missing."""
    return {name: _version(name) for name in PACKAGES}


def report(_: Channel) -> tuple[str, dict[str, str]]:
    return socket.gethostname(), versions()


def _version(name: str) -> str:
    try:
        # A GPU's build on an executor matches the CPU's on the driver.
        return importlib.metadata.version(name).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return ""
