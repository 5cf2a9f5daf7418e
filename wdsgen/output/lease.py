"""A lock for stores that have none."""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from wdsgen.output.destination import WORK, Destination

LEASE_S = 120


@contextlib.contextmanager
def leased(destination: Destination) -> Iterator[None]:
    """Each run writes a file of its own and then looks for others, so two cannot both go ahead."""
    mine, stop = f"lease-{uuid.uuid4().hex}", threading.Event()

    def renew() -> None:
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        destination.write(f"{WORK}/{mine}", json.dumps(holder).encode())

    def keep() -> None:
        while not stop.wait(LEASE_S / 6):
            with contextlib.suppress(OSError):
                renew()

    def release() -> None:
        with contextlib.suppress(OSError):  # The lease runs out anyway, and the run's own error matters more.
            destination.remove(f"{WORK}/{mine}")

    keeper = threading.Thread(target=keep, daemon=True)
    with contextlib.ExitStack() as stack:
        renew()
        stack.callback(release)
        for name in destination.sizes(WORK):
            if name.startswith("lease-") and name != mine:
                if _is_alive(destination.read(f"{WORK}/{name}")):
                    raise destination.busy()
                destination.remove(f"{WORK}/{name}")
        keeper.start()
        stack.callback(keeper.join)
        stack.callback(stop.set)
        yield


def _is_alive(lease: bytes | None) -> bool:
    holder = json.loads(lease or b"null")
    if not holder or time.time() - holder["time"] > LEASE_S:
        return False
    try:
        if holder["host"] == socket.gethostname():
            os.kill(holder["pid"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
