"""The rows that time reading. Every contender makes the same int64 tensors."""

import contextlib
import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import boto3
import corpus
import litdata
import numpy as np
import peers
import torch
import zstandard
from corpus import NUM_TOKENS
from litdata.streaming.item_loader import TokensLoader
from litdata_peer import litdata_files, shifted
from timing import OURS, Row

import wdsload
from wdsload.format.dataset import Dataset
from wdsload.storage import open_store

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers

MAIN = ("windows", 1024, "uint16", NUM_TOKENS)
TOKENS = "M tokens/s"


def padded(texts, fill=0):
    ids = np.full((len(texts), max(map(len, texts))), fill, np.int64)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text)] = text
    return torch.from_numpy(ids)


def mask(texts):
    lengths = np.array(list(map(len, texts)))
    return torch.from_numpy((np.arange(lengths.max()) < lengths[:, None]).astype(np.int64))


def padded_documents(samples):
    inputs = [sample[0][:-1] for sample in samples]
    return padded(inputs), mask(inputs), padded([sample[0][1:] for sample in samples], -100)


def padded_pairs(samples):
    return [tensor for texts in zip(*samples, strict=True) for tensor in (padded(texts), mask(texts))]


COLLATE = {"windows": shifted, "documents": padded_documents, "qa": padded_pairs}


def amounts(batches, kind):
    """Millions of tokens for windows, else thousands of rows."""
    for batch in batches:
        first = next(iter(batch.values())) if isinstance(batch, dict) else batch[0]
        yield first.numel() / 1e6 if kind == "windows" else len(first) / 1e3


def ours(path, batch_size, kind="windows", wrap=iter, **options):
    return lambda: amounts(wrap(wdsload.load(path(), batch_size, **options)), kind)


def theirs(name, data, batch_size, **options):
    return lambda: amounts(peers.READERS[name][1](data, batch_size, COLLATE[data[0]], **options), data[0])


def row(name, data, batch_size, names, contender, path, **options):
    contenders = {OURS: contender, **{peer: theirs(peer, data, batch_size, **options) for peer in names}}
    prepare = [path, *(partial(peers.READERS[peer][0], *data) for peer in names)]
    return Row(name, TOKENS if data[0] == "windows" else "k rows/s", contenders, prepare)


def windows_row(name, batch_size, data=MAIN, names=("LitData",), compression="zstd", **options):
    path = partial(corpus.windows, *data[1:], compression)
    return row(name, data, batch_size, names, ours(path, batch_size, **options), path)


def memory_map():
    rows = corpus.rows(*MAIN[1:])
    for numbers in np.array_split(np.random.default_rng(0).permutation(len(rows)), len(rows) // 32):
        some = rows[numbers]
        yield (some[:, :-1].astype(np.int64).size + some[:, 1:].astype(np.int64).size) / 2e6


def bare_zstd():
    dataset, decompressor = Dataset(open_store(corpus.windows(*MAIN[1:], "zstd"))), zstandard.ZstdDecompressor()
    for shard in dataset.manifest.shards:
        for _, block in dataset.stored_blocks(shard):
            yield len(decompressor.decompress(block)) / shard.decoded_bytes * shard.num_tokens / 1e6


def forget_pages():
    for file in (*corpus.windows(*MAIN[1:], "zstd").iterdir(), *litdata_files(*MAIN).iterdir()):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def window_rows():
    main, path = (
        windows_row("windows 32 x 1024", 32, names=list(peers.READERS)),
        partial(corpus.windows, *MAIN[1:], "zstd"),
    )
    main.contenders.update({"(memory map)": memory_map, "(zstd, one thread)": bare_zstd})
    yield main
    large = {OURS: ours(partial(corpus.repeated, 1024, 195_000, 1000), 32), "LitData": theirs("LitData", MAIN, 32)}
    yield Row(
        "200 G tokens in 1,000 shards", TOKENS, large, [partial(corpus.repeated, 1024, 195_000, 1000)], most_seconds=6
    )
    cold = windows_row("cold page cache", 32)
    cold.before_each = forget_pages
    yield cold
    for compression in ("none", "gzip"):
        yield windows_row(f"--compression {compression}", 32, compression=compression)
    for batch_size in (1, 512):
        yield windows_row(f"windows {batch_size} x 1024", batch_size)
    for batch_size in (32, 512):
        yield windows_row(f"windows {batch_size} x 128", batch_size, ("windows", 128, "uint16", NUM_TOKENS // 4))
    for compression in ("zstd", "none"):
        yield windows_row(
            f"windows 4 x 32768, {compression}", 4, ("windows", 32768, *MAIN[2:]), compression=compression
        )
    yield windows_row("uint32 ids", 32, ("windows", 1024, "uint32", NUM_TOKENS // 2))
    yield windows_row("tiny: 300,000 tokens", 32, (*MAIN[:3], 300_000))
    yield windows_row("map", 32, wrap=lambda loader: loader.map(dict))
    yield _singles(path)
    yield _ranks(path)
    in_workers = ours(path, 32, wrap=lambda loader: torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2))
    yield row("DataLoader, 2 workers", MAIN, 32, ["LitData"], in_workers, path, num_workers=2)
    mapped = ours(path, 32, wrap=lambda loader: loader.map(dict, num_workers=2))
    yield row("map, 2 workers", MAIN, 32, ["LitData"], mapped, path, num_workers=2)
    yield row("stream", MAIN, 32, ["webdataset"], lambda: amounts(_stream(path()), "windows"), path)


def _singles(path):
    def litdata_singles():
        loader = TokensLoader(block_size=1025)
        for ids in litdata.StreamingDataset(str(litdata_files(*MAIN)), item_loader=loader, shuffle=True):
            yield torch.from_numpy(ids[:-1].astype(np.int64)), torch.from_numpy(ids[1:].astype(np.int64))

    contenders = {
        OURS: lambda: (sample["input_ids"].numel() / 1e6 for sample in wdsload.load(path(), None)),
        "LitData": lambda: amounts(litdata_singles(), "windows"),
    }
    return Row("single samples", TOKENS, contenders, [path, partial(litdata_files, *MAIN)])


def _ranks(path):
    """Eight epochs each, so that a rank reads as much as the row with one rank does."""
    each = {f"{OURS} rank {rank}": ours(path, 32, rank=rank, world_size=8, epochs=8) for rank in range(8)}
    return Row("slowest of 8 ranks", TOKENS, {**each, "LitData": theirs("LitData", MAIN, 32)}, [path])


def _stream(path):
    return wdsload.stream(f"{path}/train-*.tar.zst").compose(wdsload.pad_collate(32))


def _stock_collator():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        corpus.GPT2, pad_token="<|endoftext|>", local_files_only=True
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return lambda samples: dict(collator([{"input_ids": ids.tolist()} for (ids,) in samples]))


def feature_rows():
    plain, many = partial(corpus.packed, "concat"), partial(corpus.languages, 100)
    for name, path, options in (
        ("position_ids, concat", plain, {"extra_keys": ["position_ids"]}),
        ("position_ids, best-fit", partial(corpus.packed, "best-fit"), {"extra_keys": ["position_ids"]}),
        ("mixture of 100", many, {"alpha": 0.3}),
    ):
        contenders = {OURS: ours(path, 32, **options), "LitData": theirs("LitData", MAIN, 32)}
        yield Row(name, TOKENS, {**contenders, "(plain windows)": ours(plain, 32)}, [path, plain])
    documents = ours(corpus.many_documents, 32, "documents")
    yield row(
        "documents, padded", ("documents",), 32, ["LitData", "datasets", "Grain"], documents, corpus.many_documents
    )
    grouped = {
        OURS: ours(corpus.many_documents, 32, "documents", group_by_length=True),
        "datasets": lambda: amounts(peers.read_datasets_grouped(("documents",), 32, padded_documents), "documents"),
    }
    grouped["datasets, its collator"] = lambda: amounts(
        peers.read_datasets_grouped(("documents",), 32, _stock_collator()), "documents"
    )
    yield Row(
        "documents, length groups",
        "k rows/s",
        grouped,
        [corpus.many_documents, partial(peers.datasets_files, "documents")],
    )
    yield row(
        "QA, 64 pairs", ("qa",), 64, ["LitData", "datasets", "webdataset"], ours(corpus.faq, 64, "qa"), corpus.faq
    )
    taught = {OURS: ours(corpus.taught, 8), "webdataset": lambda: (n / 1e6 for n in peers.read_webdataset_teacher(8))}
    yield Row("teacher, k = 64", TOKENS, taught, [corpus.taught, peers.webdataset_teacher_files])


def remote_rows(stack: contextlib.ExitStack, wanted):
    path = partial(corpus.windows, *MAIN[1:], "zstd")
    if wanted("HTTP, cold") and shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin"):
        url = stack.enter_context(servers.nginx(corpus.WORK))
        found = row(
            "HTTP, cold",
            MAIN,
            32,
            ["webdataset", "webdataset, npy", "datasets"],
            ours(lambda: f"{url}/{path().name}", 32),
            path,
        )
        for name in found.contenders.keys() - {OURS}:
            folder = "-".join(map(str, (peers.READERS[name][0].__name__, *MAIN)))
            found.contenders[name] = theirs(name, MAIN, 32, url=f"{url}/{folder}")
        found.most_seconds = 6
        yield found
    if wanted("S3, cold") and shutil.which("minio"):
        _, environment = stack.enter_context(servers.minio(corpus.WORK / "minio"))
        os.environ.update(environment)
        litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no public setting.

        def upload():
            client = boto3.client("s3")
            for name, folder in ((OURS, path()), ("LitData", litdata_files(*MAIN))):
                for file in folder.iterdir():
                    client.upload_file(file, "bucket", f"{name}/{file.name}")

        contenders = {
            OURS: ours(lambda: f"s3://bucket/{OURS}", 32),
            "LitData": theirs("LitData", MAIN, 32, url="s3://bucket/LitData"),
        }
        # The pause lets the downloads of a warm-up end.
        yield Row("S3, cold", TOKENS, contenders, [upload], partial(time.sleep, 2), most_seconds=20)
