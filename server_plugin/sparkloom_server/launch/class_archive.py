"""Keeping the classes that a private server's JVM loads, so that the next one maps them instead.

That is the JVM's class data sharing. It ignores an archive that does not fit it or its jars.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from sparkloom_server.launch.shim import java, spark_home
from sparkloom_server.store.cache import cache_root

# The archive is made again once a server has loaded this many times its classes.
_GROWTH = 1.1
_DUMP_SECONDS = 600
# Those of other JVMs, Sparks and releases are deleted, beyond the newest few.
_KEPT = 2


def spark_jars() -> str:
    """As a class path, in the order of Spark's launcher and without its folders."""
    jars = spark_home() / "jars"
    return os.pathsep.join(map(str, [*jars.glob("slf4j-api-*.jar"), jars / "*"]))


class ClassArchive:
    def __init__(self, shim: str, scratch: Path) -> None:
        # It must start the JVM's class path.
        self.class_path = os.pathsep.join([spark_jars(), shim])
        files = [Path(java()).resolve(), *(spark_home() / "jars").iterdir(), Path(shim)]
        key = hashlib.sha256(repr([(each, each.stat().st_mtime_ns) for each in files]).encode()).hexdigest()
        self._folder, self._loaded = cache_root() / "classes" / key[:16], scratch / "classes"

    @property
    def java_options(self) -> list[str]:
        archive = self._folder / "archive"
        using = [f'-XX:SharedArchiveFile="{archive}"'] if archive.exists() else []
        return [*using, f'-XX:DumpLoadedClassList="{self._loaded}"']

    def renew(self) -> None:
        """After the JVM has ended. It takes some seconds, for which no client should wait."""
        with suppress(OSError):
            if _size(self._loaded) > _GROWTH * _size(self._folder / "classes"):
                self._folder.mkdir(parents=True, exist_ok=True)
                with self._loaded.open("rb") as loaded:
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, self._folder, self.class_path],
                        stdin=loaded,
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        start_new_session=True,
                    )


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _dump(folder: Path, class_path: str) -> None:
    classes, draft = folder / "classes.draft", folder / "archive.draft"
    classes.write_bytes(sys.stdin.buffer.read())
    options = ["-Xshare:dump", f"-XX:SharedClassListFile={classes}", f"-XX:SharedArchiveFile={draft}"]
    command = [java(), *options, "-cp", class_path]
    if subprocess.run(command, cwd=folder, check=False, timeout=_DUMP_SECONDS).returncode == 0:
        # A JVM checks only the header, so a power cut must not leave the rest unwritten.
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(folder / "archive")
    # Even after a failure, so that a JVM which cannot do this is not asked again and again.
    classes.replace(folder / "classes")
    for old in sorted(filter(Path.is_dir, folder.parent.iterdir()), key=os.path.getmtime)[:-_KEPT]:
        shutil.rmtree(old)


if __name__ == "__main__":
    os.nice(19)
    with FileLock(Path(sys.argv[1]).with_name("lock"), blocking=False):
        _dump(Path(sys.argv[1]), sys.argv[2])
