"""Kept HTTP connections that can be cut from another thread, and that keep signed URLs out of the logs."""

import contextlib
import logging
import socket
import threading
import urllib.request
import weakref
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import urllib3

MAX_CONNECTIONS = 64


class _Secrecy(threading.local, logging.Filter):
    """urllib3 and botocore log whole URLs and signatures at DEBUG. This drops those of our own requests."""

    active = False

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.active


_secrecy = _Secrecy()
for _name in ("urllib3.connectionpool", "urllib3.connection", "botocore.auth", "botocore.regions"):
    logging.getLogger(_name).addFilter(_secrecy)


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    _secrecy.active = True
    try:
        yield
    finally:
        _secrecy.active = False


def basic_credentials(auth: str) -> str:
    return urllib3.make_headers(basic_auth=unquote(auth), basic_auth_encoding="utf-8")["authorization"]


class Connections:
    """One pool for each origin, direct or through the proxy that the environment names."""

    def __init__(self, proxy: str | None, ca_file: str | None) -> None:
        self._proxy, self._ca_file = proxy, ca_file
        self._pools: dict[tuple[Any, ...], tuple[Any, bool]] = {}
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()

    def get(self, url: urllib3.util.Url, headers: dict[str, str], stall_s: float) -> Any:
        """The response with its body unread. Redirects are not followed and nothing is retried."""
        with self._lock:
            origin = (url.scheme, url.host, url.port)
            if origin not in self._pools:
                self._pools[origin] = self._new_pool(url)
            pool, forwarded = self._pools[origin]
        with unlogged():
            return pool.urlopen(
                "GET",
                url._replace(auth=None, fragment=None).url if forwarded else url.request_uri,
                headers={"Host": url.netloc, **headers} if forwarded else headers,
                retries=False,
                redirect=False,
                assert_same_host=False,
                timeout=stall_s,
                preload_content=False,
                decode_content=False,
            )

    def close(self) -> None:
        with self._lock:
            for connection in list(self._made):
                with contextlib.suppress(OSError, AttributeError):
                    socket.socket.shutdown(connection.sock, socket.SHUT_RDWR)  # Wakes a thread that waits in recv.
            for pool, _ in self._pools.values():
                pool.close()

    def _new_pool(self, url: urllib3.util.Url) -> tuple[Any, bool]:
        settings: dict[str, Any] = {"maxsize": MAX_CONNECTIONS, "ca_certs": self._ca_file}
        proxy = self._proxy
        if proxy is None and not urllib.request.proxy_bypass(url.netloc or ""):
            proxy = urllib.request.getproxies().get(url.scheme or "")
        if proxy:
            via = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
            login = {"Proxy-Authorization": basic_credentials(via.auth)} if via.auth else {}
            manager: Any = urllib3.ProxyManager(via._replace(auth=None).url, proxy_headers=login, **settings)
        else:
            manager = urllib3.PoolManager(**settings)
        pool = manager.connection_from_host(url.host, url.port, url.scheme)
        make, made, lock = pool.ConnectionCls, self._made, self._lock

        def tracked(*args: Any, **kwargs: Any) -> Any:
            connection = make(*args, **kwargs)
            with lock:
                made.add(connection)
            return connection

        pool.ConnectionCls = tracked
        return pool, bool(proxy) and url.scheme == "http"
