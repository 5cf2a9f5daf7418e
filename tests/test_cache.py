"""The disk cache of remote blocks."""

import contextlib
import fcntl
import json
import os
import random
import threading

import pytest
import servers
from corpora import counting_windows, load, plain_batches

import wdsload
from wdsload.storage.cache import DiskCache


@pytest.fixture
def web(tmp_path, small_blocks):
    return counting_windows(tmp_path / "web", 400, compression="none", shard_size=200_000)


@pytest.fixture
def front(tmp_path):
    with servers.nginx(tmp_path) as origin, servers.proxy(origin) as url:
        yield url


def entries(cache):
    return [file for file in cache.glob("wdsload-cache/*/*") if file.is_file()]


def used_bytes(cache):
    """Taken under the cache's own lock, since a scan of a changing folder can count what was never there at once."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError), open(cache / "wdsload-cache/ledger", "rb") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        for file in cache.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                if file.is_file():
                    sizes[file.stat().st_ino] = file.stat().st_size
    return sum(sizes.values())


def test_a_warm_cache_fetches_nothing_but_the_manifest(tmp_path, web, front):
    loader = load(f"{front}/web", cache_dir=tmp_path / "cache")
    found, requests = plain_batches(loader), front.requests
    assert found + plain_batches(loader) == plain_batches(load(web, epochs=2))
    assert front.requests == requests
    other_job = {"seed": 5, "rank": 1, "world_size": 2}
    assert plain_batches(load(f"{front}/web?sig=new", cache_dir=tmp_path / "cache", **other_job)) == plain_batches(
        load(web, **other_job)
    )
    assert {request.path for request in front.log[requests:]} == {"/web/manifest.json?sig=new"}


def test_datasets_with_the_same_url_names_and_sizes_share_a_cache(tmp_path, web, front):
    for first in (0, 5000, 0):
        counting_windows(web, 400, first=first, compression="none", shard_size=200_000, overwrite=True)
        front.log.clear()
        assert plain_batches(load(f"{front}/web", cache_dir=tmp_path / "cache")) == plain_batches(load(web))
    assert {request.path for request in front.log} == {"/web/manifest.json"}


def test_damaged_cut_and_missing_entries_are_fetched_again(tmp_path, web, front):
    cache, generator = tmp_path / "cache", random.Random(0)
    list(load(f"{front}/web", cache_dir=cache))
    for file in generator.sample(sorted(entries(cache)), 30):
        data = file.read_bytes()
        file.write_bytes(generator.choice([b"", data[:-1], bytes(len(data))]))
    (cache / "wdsload-cache/ledger").unlink()
    assert plain_batches(load(f"{front}/web", cache_dir=cache)) == plain_batches(load(web))
    front.log.clear()
    list(load(f"{front}/web", cache_dir=cache))
    assert {request.path for request in front.log} == {"/web/manifest.json"}


def test_the_limit_holds_with_several_processes_after_a_killed_run(tmp_path, web, front):
    cache, limit = tmp_path / "cache", 100_000
    killed = (
        "import os, sys; from wdsload.storage.cache import DiskCache\n"
        "with DiskCache(sys.argv[1], 100_000).writing('key', 90_000, 'It'): os._exit(0)"
    )
    servers.run_python(killed, [[cache]])
    assert [file.suffix for file in entries(cache)] == [".part"]

    script = (
        "import json, sys, wdsload; loader = wdsload.load(sys.argv[1], 4, tensors='numpy', epochs=2,"
        " cache_dir=sys.argv[2], cache_size=100_000, seed=int(sys.argv[3]));"
        " print(json.dumps([batch['input_ids'].tolist() for batch in loader]))"
    )
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            sizes.append(used_bytes(cache))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        found = servers.run_python(script, [[f"{front}/web", cache, seed] for seed in range(3)])
    finally:
        done.set()
        watcher.join()
    for seed, output in enumerate(found):
        assert json.loads(output) == [batch["input_ids"].tolist() for batch in load(web, epochs=2, seed=seed)]
    assert limit / 2 < max(*sizes, used_bytes(cache)) <= limit
    assert not [file for file in entries(cache) if file.suffix]


def test_entries_in_use_outlive_those_that_are_not(tmp_path):
    cache = DiskCache(str(tmp_path), 1_000_000)
    for number in range(900):
        cache.put(f"old {number}", b"x" * 1000)
    for file in entries(tmp_path):
        os.utime(file, (0, 0))
    assert all(cache.read(f"old {number}", 0, 1000) for number in range(50))
    for number in range(300):
        cache.put(f"new {number}", b"y" * 1000)
    assert all(cache.read(f"old {number}", 0, 1000) == b"x" * 1000 for number in range(50))
    assert 900_000 < used_bytes(tmp_path) <= 1_000_000


def test_a_cache_smaller_than_a_block_is_passed_by(tmp_path, web, front):
    assert plain_batches(load(f"{front}/web", cache_dir=tmp_path / "cache", cache_size=100)) == plain_batches(load(web))
    assert used_bytes(tmp_path / "cache") == 0


def test_whole_shards_from_a_server_without_ranges_keep_to_the_limit(tmp_path, web):
    with servers.rangeless(tmp_path) as url:
        assert plain_batches(load(f"{url}/web", cache_dir=tmp_path / "cache", cache_size="450KB")) == plain_batches(
            load(web)
        )
        assert 0 < used_bytes(tmp_path / "cache") <= 450_000
        with pytest.raises(wdsload.StorageError, match=r"train-\d+.tar takes [\d,]+ bytes.*larger cache_dir"):
            list(load(f"{url}/web", cache_dir=tmp_path / "small", cache_size="10KB"))


def test_a_cache_that_cannot_be_written_is_named(tmp_path, web, front):
    (tmp_path / "file").touch()
    with pytest.raises(wdsload.StorageError, match="cache in .*file.* cannot be written.*another cache_dir"):
        list(load(f"{front}/web", cache_dir=tmp_path / "file"))


def test_local_data_is_never_cached(tmp_path, web):
    assert len(list(load(web, cache_dir=tmp_path / "cache"))) == 100
    assert not (tmp_path / "cache").exists()
