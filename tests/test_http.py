"""Datasets over HTTP, the Hub's URLs and fsspec."""

import base64
import email.utils
import gzip
import json
import logging
import multiprocessing.util
import os
import pickle
import shutil
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import servers
from corpora import counting_windows, files_of, load, manifest_of, numbered_pages, plain_batches, write_jsonl

import wdsgen
import wdsload
from wdsload.storage import Access, open_store, redact
from wdsload.storage.retry import TransientError, persist

pytestmark = pytest.mark.usefixtures("no_outside_proxy")

SECRET = "s3cr3t-value"


@pytest.fixture(autouse=True)
def _own_temporary_folder(monkeypatch, tmp_path):
    multiprocessing.util.get_temp_dir()  # Below tmp_path, the names of its sockets could be too long.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture
def web(tmp_path, small_blocks):
    return counting_windows(tmp_path / "web", 240, shard_size=3000)


@pytest.fixture
def origin(tmp_path):
    with servers.nginx(tmp_path) as url:
        yield url


@pytest.fixture
def front(origin):
    with servers.proxy(origin) as url:
        yield url


def batches(location, **options):
    return plain_batches(load(location, **options))


def on_shards(action):
    return lambda request: action if ".tar" in request.path else None


def wait_until(condition, timeout_s=3):
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def edit_manifest(folder, change):
    manifest = manifest_of(folder)
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("compression", ["zstd", "gzip", "none"])
def test_remote_batches_equal_local_ones(tmp_path, small_blocks, origin, compression):
    wdsgen.write_qa(numbered_pages({"en": 60, "de": 30}), tmp_path / "qa", tokenizer="bytes", compression=compression)
    for options in ({}, {"shuffle": False}, {"rank": 1, "world_size": 3}, {"group_by_length": True}):
        assert batches(f"{origin}/qa/", batch_size=8, **options) == batches(tmp_path / "qa", batch_size=8, **options)


def test_a_tenth_of_requests_failing_in_each_way_and_a_restart_change_nothing(web, origin, front, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.FIRST_STALL_S", 0.15)
    monkeypatch.setattr("wdsload.storage.retry.LONGEST_PAUSE_S", 0.02)
    monkeypatch.setattr("wdsload.downloads.MAX_REQUEST_BYTES", 1)
    front.fault_rate = 0.1
    loader = load(f"{front}/web")
    found = plain_batches(loader)
    restart = threading.Thread(target=origin.restart, args=(0.3,))
    restart.start()
    found += plain_batches(loader)
    restart.join()
    assert found == batches(web, epochs=2)
    assert set(front.faults) == set(servers.FAULTS)
    assert loader.stats["retries"] >= 30


def test_a_manifest_that_is_damaged_on_the_way_is_not_believed(tmp_path, web, front):
    shutil.copytree(web, tmp_path / "flipped")
    edit_manifest(tmp_path / "flipped", lambda manifest: manifest["shards"][0].update(split="trahn"))
    front.rule = lambda request: "/flipped/manifest.json" if front.requests == 1 else None
    assert batches(f"{front}/web") == batches(web)


def test_connections_are_kept_and_neighbours_are_joined(web, front):
    shards = manifest_of(web)["shards"]
    assert len(batches(f"{front}/web", shuffle=False)) == 60
    assert front.requests < sum(shard["num_blocks"] for shard in shards) / 2
    before = front.connections
    with open_store(f"{front}/web").open("manifest.json") as file:
        assert file.read() == (web / "manifest.json").read_bytes()
        file.seek(0)
        assert file.read() == (web / "manifest.json").read_bytes()
    assert front.connections == before + 1


def test_ranks_together_fetch_about_one_copy(tmp_path, small_blocks, front):
    data = counting_windows(tmp_path / "large", 16_000)
    for rank in range(8):
        assert sum(1 for _ in load(f"{front}/large", 16, rank=rank, world_size=8, shuffle_buffer=512)) == 125
    blocks = sum(int(stop) - int(start) for start, stop in block_ranges(front, manifest_of(data)["shards"][0]))
    assert 0.99 <= blocks / manifest_of(data)["shards"][0]["block_index"]["offset_bytes"] <= 1.25


def block_ranges(front, shard):
    ranges = (request.headers["Range"][6:].split("-") for request in front.log if ".tar" in request.path)
    return [(start, int(last) + 1) for start, last in ranges if int(start) < shard["block_index"]["offset_bytes"]]


def test_a_resume_fetches_only_what_is_left(web, front):
    local = load(web, shuffle=False)
    for _ in zip(range(55), local, strict=False):
        state = local.state_dict()
    remote = load(f"{front}/web", shuffle=False)
    remote.load_state_dict(state)
    assert plain_batches(remote) == batches(web, shuffle=False)[55:]
    assert not any("train-000000" in request.path for request in front.log)


def test_retry_after_is_honoured(web, front):
    front.rule = lambda request: (429, {"Retry-After": "1"}) if front.requests == 1 else None
    load(f"{front}/web")
    assert front.log[1].time_s - front.log[0].time_s >= 1


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_after_beyond_the_timeout_fails_at_once(web, front, as_date):
    wait = email.utils.formatdate(time.time() + 900, usegmt=True) if as_date else "900"
    front.rule = lambda request: (503, {"Retry-After": wait})
    with pytest.raises(wdsload.StorageError, match=r"status 503, and asks to wait (900|89\d).*raise timeout"):
        load(f"{front}/web")
    assert front.requests == 1


@pytest.mark.parametrize(
    ("status", "remedy"), [(401, "storage_options"), (403, "signed URL"), (404, "upload the file")]
)
def test_lasting_refusals_are_not_retried_and_name_the_remedy(tmp_path, front, status, remedy):
    counting_windows(tmp_path / "one", 8)
    front.rule = on_shards((status, {}))
    loader = load(f"{front}/one")
    with pytest.raises(wdsload.StorageError, match=rf"one/train-000000.tar.zst .*status {status}.*{remedy}"):
        list(loader)
    assert loader.stats["retries"] == 0


@pytest.mark.parametrize(("fault", "reason"), [("stall", "stalled"), ("reset", "dropped"), ("503", "status 503")])
def test_a_lasting_fault_ends_in_an_error_with_shard_and_reason(web, front, fault, reason):
    loader = load(f"{front}/web", timeout=0.4)
    front.rule = on_shards(fault)
    with pytest.raises(wdsload.StorageError, match=rf"train-\d+.tar.zst made no progress .* 0.4 s.*{reason}"):
        list(loader)


@pytest.mark.parametrize("serve", [servers.nginx, servers.rangeless])
@pytest.mark.parametrize("same_size", [False, True])
def test_a_dataset_replaced_during_a_run_is_an_error(tmp_path, small_blocks, serve, same_size, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.FIRST_PAUSE_S", 0)
    data = counting_windows(tmp_path / "data", 40, compression="none")
    with serve(tmp_path) as url:
        loader = load(f"{url}/data")
        assert plain_batches(loader) == batches(data)
        counting_windows(data, 40 if same_size else 50, first=1000, compression="none", overwrite=True)
        shutil.rmtree(tmp_path / f"wdsload-{os.getuid()}", ignore_errors=True)
        with pytest.raises(wdsload.DataError, match=r"train-000000.tar.* replaced after it was opened"):
            next(iter(loader))


def test_a_server_that_ignores_range_sends_each_shard_once_per_machine(tmp_path, web):
    script = (
        "import json, sys, wdsload; loader = wdsload.load(sys.argv[1], 4, tensors='numpy', epochs=2,"
        " rank=int(sys.argv[2]), world_size=2); print(json.dumps([batch['input_ids'].tolist() for batch in loader]))"
    )
    with servers.rangeless(tmp_path) as url:
        found = servers.run_python(script, [[f"{url}/web", rank] for rank in range(2)], TMPDIR=tmp_path)
        assert sorted(path for path in url.log if ".tar" in path) == [
            f"/web/{shard['path']}" for shard in manifest_of(web)["shards"]
        ]
    for rank, output in enumerate(found):
        assert json.loads(output) == [batch["input_ids"] for batch in batches(web, epochs=2, rank=rank, world_size=2)]


def test_a_faulty_server_that_ignores_range_gives_the_same_batches(tmp_path, web, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.FIRST_STALL_S", 0.15)
    with servers.rangeless(tmp_path) as origin, servers.proxy(origin, fault_rate=0.07) as front:
        assert batches(f"{front}/web") == batches(web)
    assert front.faults


def test_credentials_follow_a_redirect_only_on_their_own_host(web, origin, front):
    def rule(request):
        if request.path.startswith("/old/"):
            return 301, {"Location": request.path.partition("?")[0].replace("/old/", "/new/")}
        return 302, {"Location": f"{other}{request.path.replace('/new/', '/web/')}?signed=1"}

    with servers.proxy(origin) as other:
        front.rule = rule
        location = front.replace("://", f"://user:{SECRET}@") + f"/old?token={SECRET}"
        assert batches(location, storage_options={"headers": {"X-Key": SECRET}}) == batches(web)
    login = "Basic " + base64.b64encode(f"user:{SECRET}".encode()).decode()
    assert {(request.headers["Authorization"], request.headers["X-Key"]) for request in front.log} == {(login, SECRET)}
    assert {tuple(sorted(request.headers)) for request in other.log} == {
        ("Accept-Encoding", "Host", "Range", "User-Agent")
    }
    assert all(request.path.endswith("?signed=1") for request in other.log)


def test_a_redirect_that_expires_is_asked_for_again(web, origin, front):
    with servers.proxy(origin) as other:
        front.rule = lambda request: (302, {"Location": f"{other}{request.path}?ticket={front.requests}"})
        used = set()
        other.rule = lambda request: (403, {}) if request.path in used else used.add(request.path)
        assert batches(f"{front}/web", shuffle=False) == batches(web, shuffle=False)


@pytest.mark.parametrize(
    ("target", "message"),
    [("/again", "redirects over 8 times"), ("file:///missing", "valid HTTP address"), ("http://[", "valid HTTP")],
)
def test_a_bad_redirect_is_an_error(front, target, message):
    front.rule = lambda request: (302, {"Location": target})
    with pytest.raises(wdsload.StorageError, match=message):
        load(f"{front}/web")


def test_a_signed_query_goes_unchanged_with_every_file(web, front):
    query = "sv=2024-01-01&sig=a%2Fb%2B%3D~&se=12%3A00"
    assert batches(f"{front}/web?{query}") == batches(web)
    assert {request.path.partition("?")[2] for request in front.log} == {query}


@pytest.mark.parametrize("by", ["environment", "option", "exempt"])
def test_a_proxy_is_used_with_its_login_unless_the_host_is_exempt(web, origin, front, monkeypatch, by):
    address = front.replace("://", "://me:p%40ss@")
    if by != "option":
        monkeypatch.setenv("http_proxy", address)
    if by == "exempt":
        monkeypatch.setenv("no_proxy", servers.HOST)
    assert batches(f"{origin}/web", storage_options={"proxy": address} if by == "option" else None) == batches(web)
    logins = {request.headers["Proxy-Authorization"] for request in front.log if request.path.startswith(origin)}
    assert logins == (set() if by == "exempt" else {"Basic " + base64.b64encode(b"me:p@ss").decode()})


@pytest.mark.parametrize(("revision", "resolved"), [("", "main"), ("@v1", "v1"), ("@refs/pr/3", "refs%2Fpr%2F3")])
def test_the_hub_gets_the_token_and_its_storage_host_does_not(web, origin, front, monkeypatch, revision, resolved):
    monkeypatch.setenv("HF_ENDPOINT", front)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    prefix = f"/datasets/owner/name/resolve/{resolved}"

    def hub(request):
        if request.headers["Authorization"] != f"Bearer {SECRET}":
            return 401, {}
        return 302, {"Location": storage + request.path.removeprefix(prefix)}

    with servers.proxy(origin) as storage:
        front.rule = hub
        assert batches(f"hf://datasets/owner/name{revision}/web") == batches(web)
        with pytest.raises(wdsload.StorageError, match="status 401.*HF_TOKEN"):
            load("hf://datasets/owner/name/web", storage_options={"token": False})
    assert {request.headers["Authorization"] for request in storage.log} == {None}


def test_the_hub_gets_no_stored_token_when_its_implicit_use_is_off(web, front, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", front)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    front.rule = lambda request: request.path.partition("/resolve/main")[2]
    load("hf://datasets/owner/name/web")
    assert {request.headers["Authorization"] for request in front.log} == {None}


def test_the_rate_limit_of_the_hub_is_waited_out_beyond_the_timeout(web, front, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", front)
    answers = iter([(429, {"RateLimit": '"resolvers";r=0;t=1'})])
    front.rule = lambda request: next(answers, request.path.partition("/resolve/main")[2])
    assert len(load("hf://datasets/owner/name/web", timeout=0.9, storage_options={"token": False})) == len(load(web))
    assert front.log[1].time_s - front.log[0].time_s >= 1


def test_the_writer_lists_and_reads_a_folder_on_the_hub(tmp_path, front, cli, monkeypatch):
    # For its user agent, the library would ask its default endpoint, whatever the one given.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", str(front))
    files = [write_jsonl(tmp_path / f"in/{n}.jsonl", [{"text": f"document {n}"}]) for n in (2, 10)]
    tree = [{"type": "file", "path": f"in/{f.name}", "size": f.stat().st_size, "oid": f.stem} for f in files]
    answers = {"repo": {"id": "owner/name"}, "top": [{"type": "directory", "path": "in", "oid": "0"}], "tree": tree}
    for name, answer in answers.items():
        (tmp_path / name).write_text(json.dumps(answer))

    def hub(request):
        path = request.path.partition("?")[0]
        if "/tree/" in path:
            return "/tree" if path.endswith("/in") else "/top"
        return path.partition("/resolve/main")[2] or "/repo"

    front.rule = hub
    options = ("--tokenizer", "bytes", "--storage-options", json.dumps({"endpoint": front, "token": SECRET}))
    cli("docs", "hf://datasets/owner/name/in/*.jsonl", "-o", tmp_path / "remote", *options)
    cli("docs", tmp_path / "in", "-o", tmp_path / "local", *options)
    assert files_of(tmp_path / "remote") == files_of(tmp_path / "local")


def test_other_schemes_go_through_fsspec(tmp_path, small_blocks, cli, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.FIRST_PAUSE_S", 0)
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for number in (10, 2):
        records = [{"text": f"document {number} {at}"} for at in range(20)]
        memory.put_file(write_jsonl(tmp_path / f"in/{number}.jsonl", records), f"{root}/in/{number}.jsonl")
    cli("docs", tmp_path / "in", "-o", tmp_path / "out", "--tokenizer", "bytes")
    cli("docs", f"{root}/in/*.jsonl", "-o", f"{root}/out", "--tokenizer", "bytes")
    assert batches(f"{root}/out") == batches(tmp_path / "out")
    loader, shard = load(f"{root}/out"), f"{root}/out/train-000000.tar.zst"
    memory.pipe_file(shard, memory.cat_file(shard)[:100])
    with pytest.raises(wdsload.DataError, match="train-000000.tar.zst ends after 100 bytes"):
        list(loader)
    memory.rm(root, recursive=True)
    with pytest.raises(wdsload.NotFoundError, match="out/manifest.json does not exist"):
        load(f"{root}/out")


def test_a_file_replaced_while_fsspec_reads_it_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsload.storage.filesystem._READ_AHEAD_BYTES", 0)
    memory, name = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe_file(name, b"a" * (4 << 20))
    with open_store(name).open() as file:
        assert file.read(2) == b"aa"
        memory.pipe_file(name, b"b" * (4 << 20))
        with pytest.raises(wdsload.DataError, match="changed while it was being read"):
            file.read()
    memory.rm(name)


def test_bad_locations_and_options_are_named():
    with pytest.raises(wdsload.OptionError, match="nosuch://a/b cannot be opened.*scheme"):
        load("nosuch://a/b")
    with pytest.raises(wdsload.OptionError, match="storage_options has 'header'.*'headers'"):
        load(f"http://{servers.HOST}:1/web", storage_options={"header": {}})
    with pytest.raises(wdsload.OptionError, match="hf://datasets/OWNER/NAME"):
        load("hf://owner/name")
    with pytest.raises(wdsload.OptionError, match="socks5.*HTTP proxy"):
        load(f"http://{servers.HOST}:1/web", storage_options={"proxy": f"socks5://{servers.HOST}:1"})
    with pytest.raises(wdsload.OptionError, match="absent.pem cannot be read"):
        load(f"https://{servers.HOST}:1/web", storage_options={"ca_file": "absent.pem"})


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_remote_data_while_the_parent_does(web, origin, method):
    torch = pytest.importorskip("torch")
    running = iter(load(f"{origin}/web"))
    first = next(running)
    workers = torch.utils.data.DataLoader(
        load(f"{origin}/web"), batch_size=None, num_workers=2 if method == "fork" else 1, multiprocessing_context=method
    )
    assert plain_batches(workers) == plain_batches([first, *running]) == batches(web)


def test_blocks_larger_than_one_read_arrive_whole(web, origin, monkeypatch):
    monkeypatch.setattr("wdsload.storage.remote.PIECE_BYTES", 50)
    monkeypatch.setattr("wdsload.heap._MOST_POOLED_BYTES", 50)
    assert batches(f"{origin}/web") == batches(web)


def test_a_fork_can_leave_its_parents_loop(web, origin):
    script = (
        "import os, signal, wdsload\n"
        "batches = iter(wdsload.load(sys.argv[1], 4, tensors='numpy'))\n"
        "next(batches)\n"
        "if not os.fork():\n"
        "    signal.alarm(20), batches.close(), os._exit(0)\n"
        "print(os.wait()[1], 1 + len(list(batches)))"
    )
    assert servers.run_python(script, [[f"{origin}/web"]]) == [f"0 {len(load(web, 4))}\n"]


def test_a_user_agent_replaces_ours_in_any_spelling(web, front):
    load(f"{front}/web", storage_options={"headers": {"user-agent": "mine"}})
    assert front.log[-1].headers.get_all("User-Agent") == ["mine"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_that_closes_its_store_leaves_the_parents_connection_alone(tmp_path, origin):
    data = np.random.default_rng(0).bytes(16 << 20)
    (tmp_path / "file").write_bytes(data)
    store = open_store(f"{origin}/file")
    with store.open() as file:
        if not (pid := os.fork()):
            store.close()
            os._exit(0)
        os.waitpid(pid, 0)
        assert file.read() == data
    assert store.access.traffic.retries == 0


@pytest.mark.parametrize("fault", [None, "reset", "stall", "damage", (403, {}), (404, {}), (302, {"Location": "/?"})])
def test_no_secret_reaches_a_log_an_error_a_repr_or_a_state(web, front, caplog, fault, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.WARN_AT_ATTEMPT", 1)
    caplog.set_level(logging.DEBUG)
    location = front.replace("://", f"://user:{SECRET}@") + f"/web?signature={SECRET}"
    options = {"storage_options": {"headers": {"X-Key": SECRET}}, "timeout": 0.2 if fault else 60}
    loader = load(location, **{**options, "timeout": max(options["timeout"], 0.4)})
    stream = wdsload.stream(location.replace("/web", "/web/train-000000.tar.zst"), **options)
    shown = [loader, loader.options, loader.state_dict(), loader.stats, loader.pipeline, stream, stream.pipeline]
    front.rule = lambda request: fault
    for pipeline in (loader, stream):
        try:
            shown.append(list(pipeline))
        except wdsload.WdsError as error:
            assert "web/train-" in str(error)
            shown += [traceback.format_exception(error), pickle.dumps(error)]
    assert "web" in repr(shown)
    assert SECRET not in repr(shown) + caplog.text


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("https://me:pass@host:8443/a?sig=1#x", "https://host:8443/a"),
        ("https://me:p/a?s#s@host/a", "https://host/a"),
        ("https://me:p@ss@host/a?to=me@there", "https://host/a"),
        ("https://token@host/a", "https://host/a"),
        ("https://host:80/a@b", "https://host:80/a@b"),
        ("https://[::1]:80/a@b", "https://[::1]:80/a@b"),
        ("hf://datasets/a/b@main/c", "hf://datasets/a/b@main/c"),
        ("abfss://box@account.example/a?sig=1", "abfss://box@account.example/a"),
        ("abfs://me:pass@account.example/a", "abfs://account.example/a"),
        ("data/what?@", "data/what?@"),
    ],
)
def test_a_shown_location_has_no_login_and_no_query(location, shown):
    assert redact(location) == shown


@pytest.mark.parametrize(
    "path", ["../other.tar.zst", "/other", "a/../../b", "//127.0.0.1/a", "s3://b/c", "pipe:true", ""]
)
def test_a_manifest_cannot_lead_outside_its_dataset(web, front, path):
    edit_manifest(web, lambda manifest: manifest["shards"][0].update(path=path))
    with pytest.raises(wdsload.DataError, match="leads outside the dataset"):
        load(f"{front}/web")
    assert {request.path for request in front.log} == {"/web/manifest.json"}


def test_url_syntax_in_a_manifests_path_is_only_a_name(web, front):
    expected, name = batches(web), "%2e%2e%2fa b?c#d@é.tar.zst"
    (web / "train-000000.tar.zst").rename(web / name)
    edit_manifest(web, lambda manifest: manifest["shards"][0].update(path=name))
    assert batches(f"{front}/web") == expected


@pytest.mark.parametrize(
    "change",
    [
        {"size_bytes": 1 << 55},
        {"num_blocks": 1 << 24},
        {"num_samples": 1 << 43, "num_rows": 1 << 43},
        {"decoded_bytes": 1 << 55},
        {"decoded_bytes": 0},
        {"block_index": {"offset_bytes": 0, "size_bytes": 1 << 40, "checksum": "0" * 16}},
        {"block_index": {"offset_bytes": 0, "size_bytes": 1 << 30, "checksum": "0" * 16}},
    ],
    ids=str,
)
def test_a_manifests_false_sizes_are_an_error(tmp_path, origin, change, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.FIRST_PAUSE_S", 0)
    edit_manifest(counting_windows(tmp_path / "one", 8), lambda manifest: manifest["shards"][0].update(change))
    with pytest.raises(wdsload.DataError, match="one/(manifest.json|train-000000)"):
        next(iter(load(f"{origin}/one")))


def test_a_huge_manifest_is_refused_unread(web, front):
    os.truncate(web / "manifest.json", 1 << 30)
    with pytest.raises(wdsload.DataError, match="manifest.json is over the limit"):
        load(f"{front}/web")


def test_an_abandoned_loop_ends_its_threads_and_sockets_during_a_stall(tmp_path, front, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.FIRST_STALL_S", 1000)
    web = counting_windows(tmp_path / "web", 2500, seq_len=1024, shard_size="2MB")
    last, before = manifest_of(web)["shards"][-1], set(threading.enumerate())
    index = f"bytes={last['block_index']['offset_bytes']}-"
    front.rule = lambda r: "stall" if last["path"] in r.path and not r.headers["Range"].startswith(index) else None
    for _ in load(f"{front}/web", 32, shuffle=False, timeout=8000):
        if wait_until(lambda: front.faults["stall"], 0.02):
            break
    assert not [thread.name for thread in set(threading.enumerate()) - before if thread.name.startswith("wdsload")]
    assert wait_until(lambda: front.open_connections == 0)


@pytest.mark.parametrize("keeps_alive", [True, False])
def test_closing_a_store_ends_a_read_that_waits_for_a_silent_server(keeps_alive, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.FIRST_STALL_S", 1000)
    with socket.create_server((servers.HOST, 0)) as listener, ThreadPoolExecutor(1) as pool:
        store = open_store(f"http://{servers.HOST}:{listener.getsockname()[1]}/file", Access(timeout_s=8000))
        reading = pool.submit(store.read_file, "", 100, bytes)
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.%d 200 OK\r\nContent-Length: 9\r\n\r\n" % keeps_alive)
            time.sleep(0.05)
            store.close()
            with pytest.raises(wdsload.StorageError, match="closed while it was being read"):
                reading.result(5)


def test_inspection_commands_take_urls(web, origin, cli):
    remote, local = (json.loads(cli("info", each, "--json")) for each in (f"{origin}/web?sig={SECRET}", web))
    assert json.dumps(remote).replace(f"{origin}/web", str(web)) == json.dumps(local)
    assert cli("cat", f"{origin}/web", "-n", 3) == cli("cat", web, "-n", 3)
    assert "240" in cli("verify", f"{origin}/web")
    with open(web / "train-000001.tar.zst", "r+b") as file:
        file.write(b"damage")
    output = cli("verify", f"{origin}/web?sig={SECRET}", code=1)
    assert "train-000001.tar.zst" in output and SECRET not in output


@pytest.mark.parametrize("serve", [servers.nginx, servers.rangeless])
def test_the_writer_reads_urls_through_dropped_downloads(tmp_path, cli, serve):
    generator = np.random.default_rng(0)
    records = [{"text": generator.bytes(300).hex()} for _ in range(1500)]
    plain = write_jsonl(tmp_path / "in/0.jsonl", records)
    (tmp_path / "in/1.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), 1))
    options = ("--tokenizer", "bytes", "--workers", 1, "--unit-size", "400KB")
    cli("docs", tmp_path / "in", "-o", tmp_path / "local", *options)
    with serve(tmp_path) as origin, servers.proxy(origin, faults=("short", "reset", "503"), fault_rate=0.15) as front:
        output = cli("docs", f"{front}/in/{{0.jsonl,1.jsonl.gz}}?sig={SECRET}", "-o", tmp_path / "remote", *options)
        assert "missing.txt does not exist" in cli("docs", f"{origin}/missing.txt", "-o", tmp_path / "x", code=1)
    assert files_of(tmp_path / "remote") == files_of(tmp_path / "local")
    assert front.faults["short"] and SECRET not in output


def test_a_long_download_is_not_counted_as_time_without_progress():
    outcomes = [None, "whole"]

    def attempt(stall_s):
        if outcome := outcomes.pop(0):
            return outcome
        time.sleep(0.5)
        raise TransientError("the connection was dropped")

    assert persist(attempt, "file", Access(timeout_s=0.4), threading.Event()) == "whole"
