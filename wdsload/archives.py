"""Anyone's tar, read front to back from a path, a URL or a `pipe:` command. A cut or damaged one is an error."""

import contextlib
import io
import os
import re
import select
import signal
import subprocess
from collections.abc import Generator, Iterator
from typing import Any

from wdsload.errors import DataError, StorageError, WdsError
from wdsload.format.foreign import walk_samples
from wdsload.storage import Access, open_store, redact
from wdsload.storage.compressed import READ_ERRORS, compression_of, decompressed

PIPE = "pipe:"
_BUFFER_BYTES = 1 << 18
_SHARD = re.compile(r"\.(tar(\.\w+)?|tgz)$")


def archive_name(location: str) -> str:
    """A name that is safe to show. A command's options may hold a secret, so only what names a shard is kept."""
    if not location.startswith(PIPE):
        return redact(location)
    program, *words = [word.strip("'\"") for word in location[len(PIPE) :].split()] or [""]
    paths = (re.split(r"[?#]", redact(word.partition("=")[2] if word.startswith("-") else word))[0] for word in words)
    return " ".join([PIPE + program.partition("=")[0], *(path for path in paths if _SHARD.search(path))])


def read_archive(location: str, access: Access) -> Generator[tuple[dict[str, Any], int], None, None]:
    """Each sample, with the offset of its end in the tar."""
    name = archive_name(location)
    try:
        with _opened(location, name, access) as file:
            stream = decompressed(file, compression_of(file.peek(8)))
            yield from walk_samples(stream.read)
    except WdsError:
        raise
    except (*READ_ERRORS, ValueError) as error:
        raise DataError(f"{name} cannot be read: {error}. Copy the shard again.") from None


@contextlib.contextmanager
def _opened(location: str, name: str, access: Access) -> Iterator[Any]:
    if location.startswith(PIPE):
        with io.BufferedReader(_Command(location[len(PIPE) :], name, access.timeout_s), _BUFFER_BYTES) as output:
            yield output
    else:
        with contextlib.closing(open_store(location, access)) as store, store.open() as file:
            yield file


class _Command(io.RawIOBase):
    """The output of a shell command that the user wrote."""

    def __init__(self, command: str, name: str, timeout_s: float) -> None:
        self._name, self._timeout_s = name, timeout_s
        self._process = subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        assert self._process.stdout
        self._output: Any = self._process.stdout
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            if not self._poll.poll(1000 * self._timeout_s):
                raise subprocess.TimeoutExpired(self._name, self._timeout_s)
            count: int = self._output.readinto(buffer)
            if not count and (status := self._process.wait(self._timeout_s)):
                raise StorageError(f"{self._name} ended with status {status}. Run the command by hand to see why.")
        except subprocess.TimeoutExpired:
            raise StorageError(
                f"{self._name} made no progress within the timeout of {self._timeout_s:g} s. Check it,"
                " or raise timeout."
            ) from None
        return count

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._output.close()
        super().close()
