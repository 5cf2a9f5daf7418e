"""Servers on loopback for the tests and the benchmarks. Each is a context manager that yields its URL."""

import contextlib
import hashlib
import http.client
import http.server
import os
import random
import select
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

FAULTS = ("reset", "stall", "short", "damage", "429", "503")
HOST = "127.0.0.1"

_CHUNK_BYTES = 1 << 18
_HOP_HEADERS = ("connection", "keep-alive", "transfer-encoding", "expect", "proxy-authorization")
_NGINX_CONF = """
daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events {{ worker_connections 1024; }}
http {{
    access_log off; sendfile on; keepalive_requests 1000000;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{ listen {host}:{port} backlog=1024; root "{folder}"; }}
}}
"""


class Url(str):
    """A base URL that carries its server's controls as attributes. It pickles as a plain string."""

    def __reduce__(self):
        return str, (str(self),)


class Request(NamedTuple):
    method: str
    path: str
    headers: http.client.HTTPMessage
    time_s: float


@contextlib.contextmanager
def nginx(folder):
    """Serves `folder`. `url.restart(down_s)` kills the server and starts it again on the same port."""
    program, port = _program("nginx"), _free_port()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "nginx.conf").write_text(_NGINX_CONF.format(host=HOST, port=port, folder=Path(folder).resolve()))
        with _running([program, "-p", home, "-c", "nginx.conf", "-e", "stderr"], port) as url:
            yield url


@contextlib.contextmanager
def minio(folder, bucket="bucket"):
    """An S3 server that keeps its objects in `folder`. Yields its endpoint, and the variables that lead to it."""
    program, port = _program("minio"), _free_port()
    Path(folder, bucket).mkdir(parents=True, exist_ok=True)
    key, secret = "dummy-access-key", "dummy-secret-key"
    settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    with tempfile.TemporaryDirectory() as home:
        command = [program, "server", "--quiet", "--certs-dir", home, "--address", f"{HOST}:{port}", str(folder)]
        with _running(command, port, {**settings, "HOME": home}, "/minio/health/cluster") as url:
            environment = {
                "AWS_ENDPOINT_URL": str(url),
                "AWS_ACCESS_KEY_ID": key,
                "AWS_SECRET_ACCESS_KEY": secret,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            }
            yield url, environment


@contextlib.contextmanager
def model_hub(files):
    """Serves one model as a mirror of the Hugging Face Hub does. `files` maps each name to its bytes, or a status."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = files.get(self.path.rpartition("/")[2], 404)
            status, body = (found, b"") if isinstance(found, int) else (200, found)
            self.send_response(status)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with _serving(Handler) as url:
        yield url


@contextlib.contextmanager
def rangeless(folder, tls_context=None):
    """The server of `python -m http.server`, which ignores Range. `url.log` lists the paths asked for."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=str(folder))

        def log_request(self, *_):
            url.log.append(self.path)

        def log_message(self, *_):
            pass

    with _serving(Handler, tls_context) as url:
        url.log = []
        yield url


@contextlib.contextmanager
def proxy(upstream_url, delay_s=0, faults=FAULTS, fault_rate=0, seed=0, rule=None):
    """Passes requests on after `delay_s`. Each of `faults` hits `fault_rate` of them.

    `rule(request)` may return a fault's name, an answer as `(status, headers)`, another path to ask for, or None.
    The URL has `requests`, `bytes_sent`, `connections`, `open_connections`, `faults` (a Counter) and `log` (the last
    requests). Its `rule`, `delay_s` and `fault_rate` may be changed while it runs.
    """
    generator, lock = random.Random(seed), threading.Lock()

    class Handler(_Relay):
        upstream_address = urlsplit(upstream_url).netloc

        def count(self, **amounts):
            with lock:
                for name, amount in amounts.items():
                    setattr(url, name, getattr(url, name) + amount)

        def damage(self, data):
            damaged = bytearray(data)
            with lock:
                damaged[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
            return damaged

        def decide(self, request):
            with lock:
                url.requests += 1
                url.log.append(request)
                del url.log[:-10_000]
                action = url.rule and url.rule(request)
                if action is None and generator.random() < url.fault_rate * len(faults):
                    action = generator.choice(faults)
                if action in FAULTS:
                    url.faults[action] += 1
            time.sleep(url.delay_s)
            return action

    with _serving(Handler) as url:
        url.requests = url.bytes_sent = url.connections = url.open_connections = 0
        url.faults, url.log = Counter(), []
        url.rule, url.delay_s, url.fault_rate = rule, delay_s, fault_rate
        yield url


@contextlib.contextmanager
def tunnel(tls_context=None):
    """A proxy that serves CONNECT to loopback ports. `url.log` lists each request's target and headers."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            url.log.append((self.path, self.headers))
            with socket.create_connection((HOST, int(self.path.rpartition(":")[2]))) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                others = {self.connection: far, far: self.connection}
                while data := (ready := select.select(list(others), [], [])[0][0]).recv(_CHUNK_BYTES):
                    others[ready].sendall(data)

    with _serving(Handler, tls_context) as url:
        url.log = []
        yield url


@contextlib.contextmanager
def verbatim(answer, closes=False):
    """Sends these bytes for every request. `url.log` lists the client's port for each."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            url.log.append(self.client_address[1])
            self.wfile.write(answer)
            self.close_connection = closes

    with _serving(Handler) as url:
        url.log = []
        yield url


def run_python(script, argument_lists, **environment):
    """Runs clients at once, one process for each list of arguments, and returns their outputs."""
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{script}"]  # It is slow to import.
    settings = {"env": {**os.environ, **environment}, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, *map(str, arguments)], **settings) for arguments in argument_lists]
    outputs = [process.communicate()[0] for process in processes]
    assert not any(process.returncode for process in processes)
    return outputs


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.upstream_address, timeout=60)
        self.count(connections=1, open_connections=1)
        try:
            with contextlib.suppress(OSError, http.client.HTTPException):
                super().handle()
        finally:
            self.upstream.close()
            self.count(open_connections=-1)

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = self.decide(Request(self.command, self.path, self.headers, time.monotonic()))
        if action in ("429", "503"):
            action = (int(action), {})
        if isinstance(action, tuple):
            self.begin(action[0], {**action[1], "Content-Length": "0"}.items())
        elif action == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
        else:
            # A client that takes this for its forward proxy sends the whole URL.
            path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
            headers = {name: value for name, value in self.headers.items() if name.lower() not in _HOP_HEADERS}
            self.upstream.request(self.command, path if action in (None, *FAULTS) else action, body or None, headers)
            self.pass_on(self.upstream.getresponse(), action)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def pass_on(self, response, fault):
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in _HOP_HEADERS]
        data = response.read(None if response.chunked else _CHUNK_BYTES)
        self.begin(response.status, [*headers, *([("Content-Length", len(data))] if response.chunked else [])])
        middle = len(data) // 2
        if fault in ("short", "stall"):
            self.send(data[:middle])
            self.close_connection = True
            if fault == "stall":
                self.connection.recv(1)  # Until the client gives up.
            return
        if fault == "damage" and data:
            data = self.damage(data)
        while data:
            self.send(data)
            data = response.read(_CHUNK_BYTES)
        self.close_connection |= bool(response.length)  # The upstream server went away inside the body.

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def send(self, data):
        self.count(bytes_sent=len(data))
        self.wfile.write(data)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, address)


@contextlib.contextmanager
def _serving(handler, tls_context=None):
    with _Server((HOST, 0), handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield Url(f"{'https' if tls_context else 'http'}://{HOST}:{server.server_port}")
        finally:
            server.shutdown()


@contextlib.contextmanager
def _running(command, port, environment=None, ready_path=None):
    processes = []

    def start():
        processes.append(
            subprocess.Popen(command, env={**os.environ, **(environment or {})}, stdout=subprocess.DEVNULL)
        )
        deadline = time.monotonic() + 60
        while not _answers(port, ready_path):
            if processes[-1].poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start. Its own output says why.")
            time.sleep(0.02)

    def stop():
        while processes:
            processes[-1].kill()
            processes.pop().wait()

    def restart(down_s=0.0):
        stop()
        time.sleep(down_s)
        start()

    url = Url(f"http://{HOST}:{port}")
    url.restart = restart
    try:
        start()
        yield url
    finally:
        stop()


def _answers(port, ready_path):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as client:
        client.request("HEAD", ready_path or "/")
        return client.getresponse().status == 200 or not ready_path
    return False


def _program(name):
    found = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
    if found is None:
        raise unittest.SkipTest(f"{name} is not on PATH. Install it to run this.")  # pytest takes it for a skip.
    return found


def _free_port():
    with socket.socket() as listener:
        listener.bind((HOST, 0))
        return listener.getsockname()[1]
