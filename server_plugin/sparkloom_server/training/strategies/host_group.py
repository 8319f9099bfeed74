"""Workers that are all on one host, with memory that they share and a barrier."""

from __future__ import annotations

import mmap
import os
import socket
import struct
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from sparkloom_protos.errors import UnreachableError
from sparkloom_server.executor.channel import PATIENCE_SECONDS
from sparkloom_server.training.gathering import all_gather


class HostGroup:
    """The first worker has a socket to each of the others. A worker that dies closes its own."""

    def __init__(self, rank: int, size: int, links: list[socket.socket]) -> None:
        self.rank = rank
        self.size = size
        self._links = links
        for link in links:
            link.settimeout(PATIENCE_SECONDS)

    def close(self) -> None:
        for link in self._links:
            link.close()

    def barrier(self) -> None:
        steps: tuple[Callable[[socket.socket], Any], ...] = (
            (_hear, _tell) if self.rank == 0 else (_tell, _hear)
        )
        try:
            for step in steps:
                for link in self._links:
                    step(link)
        except OSError as error:
            raise UnreachableError(f"A worker lost touch with the others ({error})") from None

    def shared_zeros(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        """A row for each worker. It has no name, and so goes with the workers and ignores /dev/shm's size."""
        size = self.size * max(1, length) * dtype.itemsize
        if self.rank == 0:
            os.ftruncate(number := os.memfd_create("sparkloom-gradients"), size)
            for link in self._links:
                socket.send_fds(link, [b"."], [number])
        elif numbers := socket.recv_fds(self._links[0], 1, 1)[1]:
            number = numbers[0]
        else:
            raise UnreachableError("A worker lost touch with the others")
        try:
            return torch.frombuffer(mmap.mmap(number, size), dtype=dtype).view(self.size, -1)[:, :length]
        finally:
            os.close(number)


def join_host_group(wanted: bool) -> HostGroup | None:
    """Every worker calls it. None unless all want it, and can reach the first one's local socket."""
    if dist.get_backend() != "gloo":
        return None
    rank, size, name = dist.get_rank(), dist.get_world_size(), f"\0sparkloom-{uuid.uuid4().hex}"
    wanted = wanted and sys.platform == "linux" and os.environ.get("SPARKLOOM_SHARED_MEMORY") != "0"
    own = socket.socket(socket.AF_UNIX)
    own.settimeout(PATIENCE_SECONDS)
    if wanted and rank == 0:
        own.bind(name)
        own.listen(socket.SOMAXCONN)
    name = all_gather(name)[0]
    reached = wanted and rank == 0
    if wanted and rank:
        with suppress(OSError):
            own.connect(name)
            reached = _is_own_user(own)
    everyone = torch.tensor(int(reached))
    dist.all_reduce(everyone, dist.ReduceOp.MIN)
    if everyone and rank:
        return HostGroup(rank, size, [own])
    links: list[socket.socket] = []
    with own:
        while everyone and len(links) < size - 1:
            link = own.accept()[0]
            links.append(link) if _is_own_user(link) else link.close()
    return HostGroup(rank, size, links) if everyone else None


def _is_own_user(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.getuid()


def _tell(link: socket.socket) -> None:
    link.sendall(b".")


def _hear(link: socket.socket) -> None:
    if not link.recv(1):
        raise ConnectionResetError("it has left")
