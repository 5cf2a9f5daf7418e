"""Reading from and writing to a real S3 server."""

import json
import logging
import socket
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers
from corpora import counting_windows, files_of, load, plain_batches, write_jsonl

import wdsgen
import wdsload
from wdsgen.output import open_destination
from wdsgen.output.remote import RemoteDestination
from wdsload.storage import Access, open_store

s3fs = pytest.importorskip("s3fs")

BYTES = ("--tokenizer", "bytes", "--workers", 1, "--shard-size", "2KB")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as (url, environment), servers.proxy(url) as front:
        yield url, front, {**environment, "AWS_ENDPOINT_URL": str(front)}


@pytest.fixture(autouse=True)
def front(server, monkeypatch, tmp_path):
    """The proxy that all S3 clients are pointed at."""
    _, url, environment = server
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    url.rule, url.fault_rate = None, 0
    url.log.clear()
    yield url
    url.rule, url.fault_rate = None, 0


@pytest.fixture
def bucket(front):
    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def out():
    return f"s3://bucket/{uuid.uuid4().hex}/a set+é"


@pytest.fixture
def web(tmp_path, small_blocks, bucket, out):
    data = counting_windows(tmp_path / "web", 120, shard_size=3000)
    bucket.pipe({f"{out}/{name}": content for name, content in files_of(data).items()})
    return data


@pytest.fixture
def texts(tmp_path, small_blocks):
    for part in range(2):
        write_jsonl(tmp_path / f"in/{part}.jsonl", [{"text": f"text {part} {number}"} for number in range(40)])
    return tmp_path / "in"


def objects(bucket, url):
    return {name[len(url) - len("s3://") + 1 :]: bucket.cat_file(name) for name in bucket.find(url)}


def test_batches_from_a_faulty_s3_equal_local_ones(web, out, front, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.FIRST_STALL_S", 0.2)
    monkeypatch.setattr("wdsload.storage.retry.LONGEST_PAUSE_S", 0.02)
    monkeypatch.setattr("wdsload.downloads.MAX_REQUEST_BYTES", 1)
    front.fault_rate = 0.1
    assert plain_batches(load(out, epochs=2)) == plain_batches(load(web, epochs=2))
    assert set(front.faults) == set(servers.FAULTS)


def test_commands_and_stream_read_s3(web, out, cli):
    assert "120" in cli("verify", out)
    assert cli("cat", out, "-n", 2) == cli("cat", web, "-n", 2)
    remote, local = (wdsload.stream(f"{each}/train-00000{{0,1}}.tar.zst") for each in (out, web))
    assert [sample["__key__"] for sample in remote] == [sample["__key__"] for sample in local]


def test_credentials_come_from_options_or_a_profile_and_are_renewed(tmp_path, web, out, server, front, monkeypatch):
    key, secret = (server[2][name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(wdsload.StorageError, match="status 403.*AWS_ACCESS_KEY_ID"):
        load(out)
    assert len(load(out, storage_options={"key": key, "secret": secret, "endpoint_url": server[0]})) == 30

    file = tmp_path / "credentials"
    file.write_text(f"[work]\naws_access_key_id = old-key\naws_secret_access_key = {secret}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    with servers.nginx(web) as plain:
        # The old key is good for the manifest only, which is served from elsewhere since MinIO does not know it.
        front.rule = lambda request: (302, {"Location": f"{plain}/manifest.json"}) if ".json" in request.path else None
        loader = load(out, storage_options={"profile": "work"})
    file.write_text(file.read_text().replace("old-key", key))
    assert plain_batches(loader) == plain_batches(load(web))


def test_missing_things_fail_fast_and_name_the_remedy(web, out, monkeypatch, tmp_path):
    with pytest.raises(wdsload.NotFoundError, match="other/manifest.json does not exist"):
        load(f"{out}/other")
    with pytest.raises(wdsload.StorageError, match="status 403"):
        load(out, storage_options={"anon": True})
    with pytest.raises(wdsload.NotFoundError, match="s3://missing/a cannot be written to: its bucket"):
        counting_windows("s3://missing/a", 4)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "none"))
    with pytest.raises(wdsload.StorageError, match="No AWS credentials.*anon"):
        load(out)


def test_a_bucket_in_another_region_is_signed_for_there(web, out, front):
    front.rule = lambda request: None if "eu-west-1" in request.path else (301, {"x-amz-bucket-region": "eu-west-1"})
    assert plain_batches(load(out)) == plain_batches(load(web))


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_workers_sign_for_themselves(web, out):
    torch = pytest.importorskip("torch")
    workers = torch.utils.data.DataLoader(load(out), batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert plain_batches(workers) == plain_batches(load(web))


def test_no_key_token_or_signature_is_logged_or_shown(out, server, caplog):
    caplog.set_level(logging.DEBUG)
    options = {"key": server[2]["AWS_ACCESS_KEY_ID"], "secret": server[2]["AWS_SECRET_ACCESS_KEY"]}
    summary = wdsgen.write_docs(["a text"], out, tokenizer="bytes", storage_options=options)
    loader = load(out, storage_options=options)
    shown = [summary, list(loader), loader, loader.options, loader.state_dict()]
    expired = {**options, "token": "dummy-token"}
    for action in (load, lambda url, **more: counting_windows(url, 4, **more)):
        with pytest.raises(wdsload.StorageError, match="refused") as caught:
            action(out, storage_options=expired)
        shown.append(traceback.format_exception(caught.value))
    leaks = [line for line in caplog.text.splitlines() if "dummy-" in line or "Signature=" in line]
    assert not leaks
    assert "dummy-" not in repr(shown)


def test_output_to_s3_has_the_local_bytes_after_overwrite_and_append(tmp_path, texts, bucket, out, cli):
    bucket.put(str(texts), f"{out}-input", recursive=True)
    for inputs, flags in (("", ()), ("/0.jsonl", ("--overwrite",)), ("/1*", ("--append",))):
        cli("docs", f"{texts}{inputs}", "-o", tmp_path / "local", *BYTES, *flags)
        cli("docs", f"{out}-input{inputs}", "-o", out, *BYTES, *flags)
        assert objects(bucket, out) == files_of(tmp_path / "local")
    assert "already holds a dataset" in cli("docs", texts, "-o", out, *BYTES, code=1)
    assert not list((tmp_path / "tmp").iterdir())


def test_tasks_and_merge_on_s3_give_the_bytes_of_one_local_run(tmp_path, texts, bucket, out, cli):
    options = (*BYTES, "--unit-size", 900, "--compression", "gzip")
    cli("docs", texts, "-o", tmp_path / "local", *options)
    for task in ("1/2", "0/2"):
        cli("docs", texts, "-o", out, *options, "--task", task)
    cli("merge", out, "-o", out)
    assert objects(bucket, out) == files_of(tmp_path / "local")


def test_local_disk_holds_only_the_shard_being_written(tmp_path, small_blocks, out, monkeypatch):
    held, put = [], RemoteDestination.put

    def watched(self, scratch, path):
        held.append(sum(file.stat().st_size for file in (tmp_path / "tmp").rglob("*") if file.is_file()))
        put(self, scratch, path)

    monkeypatch.setattr(RemoteDestination, "put", watched)
    counting_windows(out, 800, compression="none", shard_size=100_000, workers=1)
    assert len(held) > 10
    assert 90_000 < max(held) < 210_000


def test_a_failed_upload_leaves_no_manifest_and_a_rerun_finishes(tmp_path, texts, bucket, out, front, cli):
    options = (*BYTES, "--unit-size", 900)
    cli("docs", texts, "-o", tmp_path / "local", *options)

    def uploads(part):
        return [request for request in front.log if request.method == "PUT" and part in request.path]

    front.rule = lambda request: (403, {}) if request.method == "PUT" and len(uploads(".done")) > 1 else None
    assert "was refused" in cli("docs", texts, "-o", out, *options, code=1)
    assert "manifest.json" not in objects(bucket, out)
    front.log.clear()
    front.rule = lambda request: "reset" if request.method == "PUT" and len(uploads("")) == 2 else None
    cli("docs", texts, "-o", out, *options)
    assert objects(bucket, out) == files_of(tmp_path / "local")
    assert not uploads("/0.done")


def test_a_second_run_on_one_output_is_refused(tmp_path, bucket, out, front):
    with open_destination(out, Access()).locked(), pytest.raises(wdsload.StorageError, match="Another wdsgen is writ"):
        counting_windows(out, 4, overwrite=True)
    assert objects(bucket, out) == {}

    front.delay_s = 0.005
    with ThreadPoolExecutor(2) as pool:
        runs = {first: pool.submit(counting_windows, out, 4, first=first) for first in (0, 100)}
    front.delay_s = 0
    winners = [first for first, run in runs.items() if not run.exception()]
    assert all(isinstance(run.exception(), wdsload.WdsError | None) for run in runs.values())
    assert len(winners) <= 1
    assert objects(bucket, out) == (files_of(counting_windows(tmp_path / "a", 4, first=winners[0])) if winners else {})


def test_the_lease_of_a_killed_run_does_not_block(tmp_path, bucket, out):
    (pid,) = servers.run_python("import os; print(os.getpid())", [[]])
    leases = {"here": (socket.gethostname(), time.time()), "elsewhere": ("other", time.time() - 600)}
    for name, (host, when) in leases.items():
        bucket.pipe_file(
            f"{out}/.wdsgen/lease-{name}", json.dumps({"host": host, "pid": int(pid), "time": when}).encode()
        )
    counting_windows(out, 4)
    assert objects(bucket, out) == files_of(counting_windows(tmp_path / "local", 4))


def test_requester_pays_sends_the_header_that_it_signs(web, out, front):
    assert plain_batches(load(out, storage_options={"requester_pays": True})) == plain_batches(load(web))
    assert front.log[-1].headers["x-amz-request-payer"] == "requester"


def test_urls_are_signed_for_the_region_of_the_bucket(monkeypatch):
    """Signing alone, which makes no request."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "af-south-1")
    hosts = [open_store(f"s3://{name}/web")._locate("file")[0].host for name in ("plain", "with.dots")]
    assert hosts == ["plain.s3.af-south-1.amazonaws.com", "s3.af-south-1.amazonaws.com"]
