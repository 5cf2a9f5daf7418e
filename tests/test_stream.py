"""`stream`, and the three stages that it is made of."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import pickle
import random
import re
import tarfile
from collections import Counter
from pathlib import Path

import msgpack
import numpy as np
import pytest
import servers
import webdataset as wds
import zstandard
from corpora import counting_windows, load, numbered_documents, numbered_pages, plain, plain_batches, stored_ids

import wdsgen
import wdsload

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def tar_bytes(members, tar_format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tar_format) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.type = (0, tarfile.DIRTYPE) if data is None else (len(data), tarfile.REGTYPE)
            archive.addfile(member, io.BytesIO(data or b""))
    return file.getvalue()


def numbered_tar(numbers):
    return tar_bytes({f"{n:05d}.{suffix}": b"%d" % n for n in numbers for suffix in ("cls", "txt")})


def write_shards(folder, sizes, first=0):
    folder.mkdir(exist_ok=True)
    for at, (size, stop) in enumerate(zip(sizes, itertools.accumulate(sizes), strict=True)):
        (folder / f"{at}.tar").write_bytes(numbered_tar(range(first + stop - size, first + stop)))
    return f"{folder}/{{0..{len(sizes) - 1}}}.tar"


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [10, 10, 3, 17])


def numbers(samples, count=None):
    return [sample["cls"] for sample in itertools.islice(samples, count)]


def stored(urls, **options):
    return wdsload.stream(urls, shuffle_buffer=0, **options)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_any_compression_is_read_from_a_path_a_url_and_a_pipe(tmp_path, suffix):
    file = tmp_path / f"shard.tar{suffix}"
    file.write_bytes(COMPRESSORS[suffix](numbered_tar(range(5))))
    with servers.rangeless(tmp_path) as url:
        for location in (file, f"file://{file}", f"{url}/{file.name}", f"pipe:cat {file}"):
            assert [(sample["__key__"], sample["cls"], sample["txt"]) for sample in stored(location)] == [
                (f"{n:05d}", n, str(n)) for n in range(5)
            ]


def test_braces_globs_and_lists_name_the_same_shards(tmp_path, shards):
    for urls in (shards, f"{tmp_path}/shards/*.tar", sorted((tmp_path / "shards").iterdir()), f"pipe:cat {shards}"):
        assert numbers(stored(urls)) == list(range(40))
    assert numbers(stored(f"pipe:cat {tmp_path}/shards/0.tar # {{")) == list(range(10))


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_odd_tars_give_the_samples_that_stock_webdataset_finds(tmp_path, tar_format):
    long = "ü" * 40 + "/" + "é" * 40
    names = [
        "./a.txt",
        "./a.seg.PNG",
        "v1.0/b.txt",
        "README",
        "__meta__/x.json",
        f"{long}.txt",
        f"{long}.json",
        "c.txt",
    ]
    file = tmp_path / "odd.tar"
    file.write_bytes(tar_bytes({"v1.0": None, **{name: name.encode() for name in names}, "c.bin": b""}, tar_format))
    stock, ours = (
        [{k: v for k, v in sample.items() if k != "__local_path__"} for sample in pipeline]
        for stage in (wds.tarfile_to_samples(), wdsload.tarfile_to_samples())
        for pipeline in [wds.DataPipeline(wds.SimpleShardList([str(file)]), stage)]
    )
    assert ours == stock
    assert [sample["__key__"] for sample in ours] == ["./a", "v1.0/b", long, "c"]


def test_a_stock_pipeline_reads_zstd_shards_after_one_change(tmp_path, small_blocks):
    data = counting_windows(tmp_path / "web", 50)
    pipeline = wds.DataPipeline(
        wds.SimpleShardList(f"{data}/train-000000.tar.zst"),
        wdsload.tarfile_to_samples(),
        wds.decode(),
        wds.to_tuple("tokens.npy"),
    )
    assert [ids.tolist() for (ids,) in pipeline] == stored_ids(data)


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_a_shard_cut_anywhere_is_an_error_and_gives_no_partial_sample(tmp_path, suffix):
    whole = numbered_tar(range(4))[: 17 * 512]
    frames = [COMPRESSORS[suffix](whole[start : start + 2048]) for start in range(0, len(whole), 2048)]
    data, file = b"".join(frames), tmp_path / f"cut.tar{suffix}"
    edges = itertools.accumulate(map(len, frames[:-1]))
    for size in {0, *edges, *random.Random(0).sample(range(len(data)), 60)}:
        file.write_bytes(data[:size])
        with pytest.raises(wdsload.DataError, match="cut.tar.* cannot be read"):
            for sample in stored(file):
                assert sample["txt"] == str(sample["cls"])


def test_a_flipped_bit_in_a_header_or_a_gzip_stream_is_an_error(tmp_path):
    generator, whole, file = random.Random(0), numbered_tar(range(4)), tmp_path / "flipped.tar"
    packed = gzip.compress(whole, 0)
    for data, places in ((whole, [*range(2048, 2196), *range(2204, 2560)]), (packed, range(20, len(packed)))):
        for place in generator.sample(places, 30):
            damaged = bytearray(data)
            damaged[place] ^= 1 << generator.randrange(8)
            file.write_bytes(damaged)
            with pytest.raises(wdsload.DataError, match="flipped.tar"):
                list(stored(file))


def test_a_handler_may_skip_a_bad_shard(tmp_path, shards):
    (tmp_path / "shards/1.tar").write_bytes(b"not a tar" * 100)
    errors = []
    stage = wdsload.tarfile_to_samples(lambda error: errors.append(str(error)) or True)
    assert numbers(wds.DataPipeline(wds.SimpleShardList(shards), stage, wdsload.decode())) == [
        *range(10),
        *range(20, 40),
    ]
    assert len(errors) == 1 and "1.tar cannot be read: it is not a tar archive" in errors[0]


@pytest.mark.parametrize("serve", [servers.nginx, servers.rangeless])
def test_a_dropped_download_is_continued(tmp_path, serve, monkeypatch):
    monkeypatch.setattr("wdsload.storage.retry.FIRST_STALL_S", 0.15)
    members = {f"{n}.bin": random.Random(n).randbytes(100_000) for n in range(12)}
    (tmp_path / "a.tar.zst").write_bytes(zstandard.compress(tar_bytes(members)))
    faults = iter(["503", "short", "stall", "reset"])
    with serve(tmp_path) as origin, servers.proxy(origin, rule=lambda _: next(faults, None)) as front:
        assert [sample["bin"] for sample in stored(f"{front}/a.tar.zst")] == list(members.values())
    assert front.requests == 5


def test_a_download_goes_on_where_it_broke_unless_the_file_changed(tmp_path):
    file = tmp_path / "a.tar"
    file.write_bytes(tar_bytes({f"{n}.bin": bytes([n]) * (1 << 20) for n in range(40)}))
    with servers.nginx(tmp_path) as origin, servers.proxy(origin) as front:
        kept, changed = (iter(stored(f"{front}/a.tar")) for _ in range(2))
        assert next(kept)["bin"][0] == next(changed)["bin"][0] == 0
        origin.restart()
        assert [set(sample["bin"][::4096]) for sample in kept] == [{n} for n in range(1, 40)]
        assert re.fullmatch(r"bytes=[1-9]\d+-", front.log[-1].headers["Range"])
        os.utime(file, (0, 0))
        with pytest.raises(wdsload.DataError, match="a.tar changed while it was being read"):
            list(changed)


def test_a_command_that_fails_or_stalls_is_an_error_without_its_secrets(tmp_path, shards):
    file = tmp_path / "shards/0.tar"
    secrets = "-H 'Key: hush' --url=https://me:hush@host/a.tar?s=hush $BASE/b.tar?s=hush"
    with pytest.raises(wdsload.StorageError, match=r"0.tar ended with status 3") as caught:
        list(stored(f"pipe:KEY=hush true {secrets}; cat {file} ; exit 3"))
    assert "hush" not in str(caught.value) and "https://host/a.tar" in str(caught.value)
    with pytest.raises(wdsload.StorageError, match="no progress within the timeout of 0.2 s"):
        list(stored("pipe:sleep 100", timeout=0.2))


def test_an_abandoned_loop_ends_its_command(tmp_path, shards):
    for _ in stored(f"pipe:echo $$ > {tmp_path}/pid; cat {tmp_path}/shards/0.tar; sleep 100"):
        break
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_members_are_decoded_by_suffix_and_nothing_is_unpickled(tmp_path):
    def npy(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    pickled = pickle.dumps([1])
    members = {"npy": npy(np.eye(2)), "mp": msgpack.packb({"a": 2}), "json": b"[3]", "jpg": b"raw"}
    members |= dict.fromkeys(("pkl", "pyd", "pth", "pickle"), pickled)
    (tmp_path / "a.tar").write_bytes(tar_bytes({f"a.{suffix}": data for suffix, data in members.items()}))
    for pipeline in (stored(tmp_path / "a.tar"), stored(tmp_path / "a.tar", decode=False).decode()):
        (sample,) = pipeline
        assert plain({suffix: sample[suffix] for suffix in members}) == {
            **members,
            "npy": [[1, 0], [0, 1]],
            "mp": {"a": 2},
            "json": [3],
        }
    (sample,) = stored(tmp_path / "a.tar", decode=False).decode(wds.autodecode.basichandlers)
    assert sample["pyd"] == pickled
    for name, data in (
        ("b.npy", npy(np.array([{}]))),
        ("b.npz", b"PK\x03\x04cut"),
        ("b.json", b"{"),
        ("b.mp", b"\xc1"),
    ):
        (tmp_path / "b.tar").write_bytes(tar_bytes({name: data}))
        with pytest.raises(wdsload.DataError, match=f"b.tar: {name} cannot be decoded"):
            list(stored(tmp_path / "b.tar"))


def test_each_loop_is_a_new_order_that_follows_the_seed(shards):
    first, again, other = (wdsload.stream(shards, shuffle_buffer=8, seed=seed) for seed in (0, 0, 1))
    epochs = [numbers(first) for _ in range(3)]
    assert all(sorted(epoch) == list(range(40)) for epoch in epochs)
    assert len({tuple(order) for order in [*epochs, numbers(other)]}) == 4
    again.set_epoch(1)
    assert [numbers(again), numbers(again)] == epochs[1:]


def test_ranks_get_equal_counts_or_an_error(shards, monkeypatch):
    parts = [numbers(stored(shards, rank=rank, world_size=2, samples_per_epoch=25)) for rank in range(2)]
    assert parts == [[*range(10), 20, 21], [*range(10, 20), 23, 24]]
    with pytest.raises(wdsload.DataError, match="rank 0, worker 0 ran out after 13 of its 20 samples"):
        list(stored(shards, rank=0, world_size=2, samples_per_epoch=40))
    built_early = wdsload.stream(shards)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for action in (lambda: wdsload.stream(shards), lambda: list(built_early)):
        with pytest.raises(wdsload.OptionError, match="2 ranks would take unequal steps.*samples_per_epoch"):
            action()


def test_resampling_gives_each_rank_its_own_order_however_few_the_shards(tmp_path):
    shard = write_shards(tmp_path / "one", [20])
    options = {"resample": True, "samples_per_epoch": 600, "world_size": 3, "shuffle_buffer": 10}
    parts = [numbers(wdsload.stream(shard, rank=rank, **options)) for rank in range(3)]
    assert [(len(part), set(part)) for part in parts] == [(200, set(range(20)))] * 3
    assert len(set(map(tuple, parts))) == 3


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize(("method", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_workers_share_the_shards_and_get_a_new_order_each_epoch(shards, method, persistent):
    torch = pytest.importorskip("torch")
    options = {"batch_size": None, "num_workers": 2 if method == "fork" else 1, "multiprocessing_context": method}
    workers = torch.utils.data.DataLoader(wdsload.stream(shards), persistent_workers=persistent, **options)
    first, second = numbers(workers), numbers(workers)
    assert sorted(first) == sorted(second) == list(range(40)) and first != second
    if not persistent:
        counted = wdsload.stream(shards, resample=True, samples_per_epoch=51, rank=1, world_size=2, shuffle_buffer=5)
        assert len(numbers(torch.utils.data.DataLoader(counted, **options))) == 25


def test_weights_set_the_shares(tmp_path, shards):
    small = write_shards(tmp_path / "small", [5], first=100)
    named = wdsload.stream({"a": shards, "b": small}, weights={"b": 3, "a": 1}, shuffle_buffer=5)
    samples = list(itertools.islice(named, 1000))
    assert all(sample["source_id"] == (sample["cls"] >= 100) for sample in samples)
    assert Counter(sample["source_id"] for sample in samples)[1] == pytest.approx(750, abs=45)
    assert numbers(wdsload.stream([shards, small], weights=[1, 3], shuffle_buffer=5), 1000) == numbers(samples)


@pytest.mark.parametrize(
    ("urls", "options", "message"),
    [
        ([], {}, "no shard"),
        ("missing-{0..1}.tar", {}, "missing-0.tar names no tar file"),
        ("shards", {}, "shards names no tar file"),
        ("empty.tar", {"resample": True}, "hold no sample"),
        ("shards/0.tar", {"weights": [1, 2]}, "weights"),
        (["shards/0.tar", "shards/1.tar"], {"weights": [1]}, "weights"),
        (["shards/0.tar"], {"weights": [1, 2]}, "weights"),
        ({"a": "shards/0.tar"}, {"weights": [1]}, "weights"),
        ({"a": "shards/0.tar"}, {"weights": {"b": 1}}, "'b'"),
        ({"a": "shards/0.tar"}, {"weights": {"a": 1}, "resample": False}, "need resample"),
        ("shards/0.tar", {"shuffle_buffer": -1}, "shuffle_buffer"),
        ("shards/0.tar", {"samples_per_epoch": 1, "rank": 0, "world_size": 2}, "below the 2 ranks"),
    ],
)
def test_bad_arguments_are_named(tmp_path, shards, monkeypatch, urls, options, message):
    monkeypatch.chdir(tmp_path)
    Path("empty.tar").write_bytes(tar_bytes({}))
    with pytest.raises(wdsload.WdsError, match=message):
        next(iter(wdsload.stream(urls, **options)))


PADDINGS = [
    {},
    {"padding_side": "left", "pad_id": 7, "pad_to_multiple_of": 4},
    {"padding": "max_length", "max_length": 12},
]


def collated(data, batch_size, **options):
    """The batches of the decoded shards, of load's single samples, and of load itself."""
    stage = wdsload.pad_collate(batch_size, tensors="numpy", **options)
    singles = {name: value for name, value in options.items() if name == "layout"}
    return [
        plain_batches(stored(f"{data}/*.tar.zst").compose(stage)),
        plain_batches(load(data, None, shuffle=False, **singles).compose(stage)),
        plain_batches(load(data, batch_size, shuffle=False, **options, **whole_pages_off(data))),
    ]


def whole_pages_off(data):
    return {"whole_pages": False} if data.name == "qa" else {}


def without(key, batches):
    return [{name: value for name, value in batch.items() if name != key} for batch in batches]


@pytest.mark.filterwarnings("ignore:pad_collate cuts")
@pytest.mark.parametrize("layout", ["shifted", "hf"])
@pytest.mark.parametrize("options", PADDINGS)
def test_collated_documents_equal_loads_batches(tmp_path, layout, options):
    wdsgen.write_docs(numbered_documents({"en": 22}), tmp_path / "docs")
    for last_batch in ("pad", "drop"):
        decoded, singles, expected = collated(tmp_path / "docs", 4, layout=layout, last_batch=last_batch, **options)
        assert decoded == singles == expected
        assert len(expected) == (6 if last_batch == "pad" else 5)


@pytest.mark.parametrize("layout", ["shifted", "hf"])
def test_collated_windows_equal_loads_batches(tmp_path, layout):
    wdsgen.write_tokens(np.arange(1, 96), tmp_path / "web", seq_len=8)
    decoded, singles, expected = collated(tmp_path / "web", 4, layout=layout)
    if layout == "shifted":
        assert decoded[-1]["attention_mask"] == [[1] * 8] * 3 + [[1] * 6 + [0] * 2]
        assert without("attention_mask", decoded) == singles == expected
    else:
        # Nothing in a stored window tells that its last token belongs to the next one.
        assert decoded[0]["input_ids"][1] == list(range(9, 18))
        assert singles == expected


@pytest.mark.parametrize("pack", ["concat", "best-fit"])
@pytest.mark.parametrize("options", [{}, {"extra_keys": ["position_ids"]}, {"padding_side": "left"}])
def test_collated_packed_windows_equal_loads_batches(tmp_path, pack, options):
    wdsgen.write_tokens(numbered_documents({"en": 30}, longest=12), tmp_path / "web", seq_len=16, pack=pack)
    stage = wdsload.pad_collate(2, tensors="numpy", last_batch="pad", **options)
    assert plain_batches(load(tmp_path / "web", None, shuffle=False, **options).compose(stage)) == plain_batches(
        load(tmp_path / "web", 2, shuffle=False, last_batch="pad", **options)
    )


@pytest.mark.parametrize("layout", ["shifted", "hf"])
def test_collated_prompts_stay_masked(tmp_path, layout):
    records = [{"prompt": "q" * size, "text": "a" * (19 - 2 * size)} for size in range(1, 9)]
    wdsgen.write_docs(records, tmp_path / "docs", tokenizer="bytes", prompt_field="prompt", response_field="text")
    decoded, singles, expected = collated(tmp_path / "docs", 4, layout=layout, pad_id=0)
    assert decoded == singles == expected
    assert expected[1]["targets" if layout == "shifted" else "labels"][0][:4] == [-100] * 4


@pytest.mark.filterwarnings("ignore:pad_collate cuts")
@pytest.mark.parametrize(("tokenizer", "options"), [(None, {}), *(("bytes", options) for options in PADDINGS)])
def test_collated_pages_equal_loads_batches(tmp_path, tokenizer, options):
    wdsgen.write_qa(numbered_pages({"en": 12}), tmp_path / "qa", tokenizer=tokenizer)
    decoded, singles, expected = collated(tmp_path / "qa", 3, last_batch="pad", **options)
    assert singles == expected
    assert without("page_id", decoded) == without("page_id", expected)
    ours, loads = ([page for batch in batches for page in batch["page_id"]] for batches in (decoded, expected))
    assert len(set(zip(ours, loads, strict=True))) == len(set(ours)) == len(set(loads)) >= 12


def test_collating_pages_on_several_ranks_warns_of_unequal_steps(tmp_path, monkeypatch):
    wdsgen.write_qa(numbered_pages({"en": 12}), tmp_path / "qa")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="unequal steps"):
        list(stored(f"{tmp_path}/qa/*.zst", samples_per_epoch=12).compose(wdsload.pad_collate(4, tensors="numpy")))


def test_pad_collate_takes_lists_cuts_loudly_and_names_bad_samples():
    stage = wdsload.pad_collate(tensors="numpy", max_length=2, eos_id=9)
    with pytest.warns(UserWarning, match="cuts rows to max_length=2"):
        (batch,) = plain_batches(stage([[{"input_ids": [1, 2, 3, 9]}, {"input_ids": [4, 9]}]]))
    assert (batch["input_ids"], batch["targets"]) == ([[1, 2], [4, 9]], [[2, 9], [9, -100]])
    for items, message in (
        ([{"input_ids": [1, 2]}], "Give it a batch size"),
        ([[{"tokens.npy": b"raw"}]], r"Put wdsload.decode\(\) before it"),
        ([[{"input_ids": [1, -2]}]], "whole numbers from 0"),
        ([[{"input_ids": [1.5, 2]}]], "whole numbers from 0"),
        ([[{"input_ids": [[1, 2], [3, 4]]}]], "flat list"),
        ([[{"input_ids": [1, 2, 3], "labels": [1, 7, 3]}]], "a sample has others"),
    ):
        with pytest.raises(wdsload.OptionError, match=message):
            list(stage(items))
    with pytest.raises(wdsload.OptionError, match="no option 'seed'"):
        wdsload.pad_collate(2, seed=0)


def test_pad_collate_gives_torch_tensors_by_default():
    torch = pytest.importorskip("torch")
    (batch,) = wdsload.pad_collate(2)([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])
    assert batch["targets"].dtype == torch.int64 and batch["targets"].tolist() == [[2, 3], [5, -100]]


def test_the_classic_pipeline_example_mixes_its_languages():
    example = Path(__file__).parents[1] / "examples/classic_pipeline.py"
    script = "import random, runpy; random.seed(0); runpy.run_path(sys.argv[1], run_name='__main__')"
    (output,) = servers.run_python(script, [[example]])
    rows = [int(count) for count in re.findall(r"(\d+) rows", output)]
    assert sum(rows) == 1600 and rows[0] == pytest.approx(1200, abs=80)
    assert "'input_ids': (32," in output
