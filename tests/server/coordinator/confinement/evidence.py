"""What a server did, as seen from outside it."""

import ctypes
import os
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path

# From inotify(7). Listing a folder opens it.
_READ = 0x001 | 0x020  # ACCESS, OPEN
_WRITTEN = 0x002 | 0x004 | 0x040 | 0x080 | 0x100 | 0x200  # MODIFY, ATTRIB, MOVED_*, CREATE, DELETE
_EVENT = struct.Struct("iIII")


class Watch:
    """The kernel queues an event before the call that caused it returns, so there is nothing to wait for."""

    def __init__(self, *, unread, unwritten):
        libc = ctypes.CDLL(None, use_errno=True)
        self._queue, self._folders = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), {}
        for tops, mask in ((unwritten, _WRITTEN), (unread, _READ | _WRITTEN)):
            for folder in [parent for top in tops for parent, _, _ in os.walk(top)]:
                number = libc.inotify_add_watch(self._queue, os.fsencode(folder), mask)
                assert number >= 0, os.strerror(ctypes.get_errno())
                self._folders[number] = folder

    def events(self):
        """Pairs of "read" or "written" and a path, since the last call."""
        data, found = b"", set()
        with suppress(BlockingIOError):
            while True:
                data += os.read(self._queue, 1 << 16)
        while data:
            number, mask, _, length = _EVENT.unpack_from(data)
            name, data = data[_EVENT.size :][:length], data[_EVENT.size + length :]
            path = Path(self._folders.get(number, "the queue overflowed"), os.fsdecode(name.rstrip(b"\0")))
            found.add(("read" if mask & _READ else "written", path))
        return found

    def close(self):
        os.close(self._queue)


class Listener:
    """A port on loopback that counts its callers, and hangs up on them."""

    def __init__(self):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port, self.calls = self._socket.getsockname()[1], 0
        threading.Thread(target=self._answer, daemon=True).start()

    def _answer(self):
        with suppress(OSError):
            while True:
                with self._socket.accept()[0]:
                    self.calls += 1

    def close(self):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
