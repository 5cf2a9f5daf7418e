"""The framing of HTTP answers, kept connections, TLS and tunnels."""

import base64
import contextlib
import shutil
import ssl
import subprocess
import time

import pytest
import servers

import wdsload
from wdsload.storage import Access, open_store

pytestmark = pytest.mark.usefixtures("no_outside_proxy")

OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture
def tls(tmp_path):
    """A server's context, and its certificate."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext"
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), f"subjectAltName=IP:{servers.HOST}", *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    (tmp_path / "file").write_bytes(b"hello" * 100_000)
    return context, str(certificate)


def fetch(url, timeout_s=5, **options):
    """A store reads such a file twice."""
    with contextlib.closing(open_store(url, Access(timeout_s, options))) as store:
        return store.read_file("file", 1 << 20, bytes), store.access.traffic.retries


@pytest.mark.parametrize(
    ("answer", "closes", "connections"),
    [
        (OK + b"Content-Length: 5\r\n\r\nhello", False, 1),
        (b"HTTP/1.1 200\nCONTENT-LENGTH:5 \nX: caf\xe9\n folded\n\nhello", False, 1),
        (b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK + b"Content-Length: 5\r\n\r\nhello", False, 1),
        (OK + b"Transfer-Encoding: Chunked\r\nContent-Length: 1\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n", False, 2),
        (OK + b"Content-Length: 5\r\nConnection: Close\r\n\r\nhello", True, 2),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nhello", True, 2),
        (OK + b"\r\nhello", True, 2),
    ],
)
def test_every_framing_gives_the_body_without_a_retry(answer, closes, connections):
    with servers.verbatim(answer, closes) as url:
        assert fetch(url) == (b"hello", 0)
        assert len(set(url.log)) == connections


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"SSH-2.0\r\n\r\n",
        OK + b"Content-Le",
        OK + b"Content-Length: 6\r\n\r\nhello",
        OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n",
        OK + b"Transfer-Encoding: chunked\r\n\r\n-5\r\nhello\r\n",
        OK + b"X: y\r\n" * 1000 + b"\r\nhello",
        OK + b"X: " + b"y" * 100_000 + b"\r\n\r\nhello",
        b"HTTP/1.1 100 Continue\r\n\r\n" * 1000 + OK + b"\r\nhello",
    ],
    ids=range(9),
)
def test_a_cut_or_endless_answer_is_an_error(answer):
    with servers.verbatim(answer, closes=True) as url, pytest.raises(wdsload.StorageError, match="was dropped"):
        fetch(url, 0.2)


def test_a_connection_that_the_server_closed_while_idle_costs_no_retry(monkeypatch):
    monkeypatch.setattr("wdsload.storage.connections._FRESH_S", 0.01)
    with servers.verbatim(OK + b"Content-Length: 5\r\n\r\nhello", closes=True) as url:
        with contextlib.closing(open_store(f"{url}/file")) as store:
            for _ in range(2):
                with store.open() as file:
                    assert file.read() == b"hello"
                time.sleep(0.2)
        assert (len(url.log), store.access.traffic.retries) == (2, 0)


def test_https_needs_a_trusted_certificate_for_that_host(tmp_path, tls):
    with servers.rangeless(tmp_path, tls[0]) as url:
        for address, options in ((url, {}), (url.replace(servers.HOST, "localhost"), {"ca_file": tls[1]})):
            with pytest.raises(wdsload.StorageError, match="certificate is not trusted.*ca_file"):
                fetch(address, **options)
        assert fetch(url, ca_file=tls[1]) == (b"hello" * 100_000, 0)


@pytest.mark.parametrize("proxy_has_tls", [False, True])
def test_https_goes_through_a_tunnel_that_gets_only_its_own_login(tmp_path, tls, proxy_has_tls):
    with servers.rangeless(tmp_path, tls[0]) as url, servers.tunnel(tls[0] if proxy_has_tls else None) as via:
        options = {"proxy": via.replace("://", "://me:pw@"), "headers": {"Authorization": "token"}}
        assert fetch(url, ca_file=tls[1], **options) == (b"hello" * 100_000, 0)
        seen = {(target, headers["Proxy-Authorization"], headers["Authorization"]) for target, headers in via.log}
        assert seen == {(url.removeprefix("https://"), "Basic " + base64.b64encode(b"me:pw").decode(), None)}
        with pytest.raises(wdsload.StorageError, match="certificate is not trusted"):
            fetch(url, **options)
    with pytest.raises(wdsload.StorageError, match="the proxy cannot be reached"):
        fetch(url, 0.2, **options)


def test_many_connections_that_died_unseen_cost_one_retry(tmp_path):
    """The proxy keeps them open, as a load balancer does, and drops each when it is next used."""
    (tmp_path / "file").write_bytes(b"hello")
    with (
        servers.nginx(tmp_path) as origin,
        servers.proxy(origin) as url,
        contextlib.closing(open_store(f"{url}/file", Access(timeout_s=3))) as store,
    ):
        for file in [store.open() for _ in range(30)]:
            with file:
                assert file.read() == b"hello"
        origin.restart()
        with store.open() as file:
            assert (file.read(), store.access.traffic.retries) == (b"hello", 1)
