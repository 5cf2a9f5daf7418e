"""The tokenizers would each start a thread for every core, whatever --workers says."""

import contextlib
import os
import threading
from collections.abc import Iterator

_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "FASTOKENS_BPE_THREADS": "1"}

_lock = threading.Lock()
_users: list[None] = []
_changed: list[str] = []


@contextlib.contextmanager
def no_library_threads() -> Iterator[None]:
    """Units may overlap in one process, so the environment changes for the first and is restored by the last."""
    with _lock:
        _users.append(None)
        for name in _ONE_THREAD.keys() - os.environ.keys():
            os.environ[name] = _ONE_THREAD[name]
            _changed.append(name)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            while _changed and not _users:
                os.environ.pop(_changed.pop(), None)
