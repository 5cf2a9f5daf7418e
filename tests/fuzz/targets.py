"""Our parsers, as functions of bytes. Each may return or raise a WdsError, and nothing else.

Stored data gets valid checksums around the given bytes, or no input would get past them.
"""

import contextlib
import http.client
import io
import json
import struct
import tarfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import zstandard
from msgspec.structs import replace

import wdsgen
import wdsload
from wdsgen.output.shard_files import BlockLog
from wdsgen.output.shards import content_hash
from wdsload.format.manifest import Span, decode_manifest, digest, encode_manifest, fingerprint
from wdsload.storage.connections import Response

PAGES = [{"id": n, "domain": "a.com", "qa_pairs": [{"question": "q", "answer": "a" * n}] * n} for n in (1, 2, 3)]
WRITERS = {
    "windows": lambda out: wdsgen.write_tokens(["abcdef", "ghijk"], out, seq_len=4, **SMALL),
    "in-place": lambda out: wdsgen.write_tokens(["abcdef"], out, seq_len=4, **SMALL),
    "documents": lambda out: wdsgen.write_docs(["abcdef", "g", "hi"], out, **SMALL),
    "qa": lambda out: wdsgen.write_qa(PAGES, out, **SMALL),
}
SMALL = {"tokenizer": "bytes", "compression": "none", "workers": 1}


class Target(NamedTuple):
    seeds: list[bytes]
    parse: Callable[[bytes], object]

    def run(self, data):
        with contextlib.suppress(wdsload.WdsError):
            self.parse(data)


def read_all(folder):
    """Even a stated size of billions must fail at once, since the files are tiny."""
    for batch_size in (2, None):
        for _ in wdsload.load(folder, batch_size, tensors="numpy"):
            pass
    wdsgen.info(folder)
    wdsgen.verify(folder)


def manifest_target(folder, kind):
    WRITERS[kind](folder)

    def parse(data):
        (folder / "manifest.json").write_bytes(data)
        read_all(folder)

    return Target([(folder / "manifest.json").read_bytes()], parse)


class _OneBlock:
    """A dataset of one block, whose parts can be swapped for other bytes."""

    def __init__(self, folder, kind):
        WRITERS[kind](folder)
        self.folder, self.manifest = folder, decode_manifest((folder / "manifest.json").read_bytes(), "")
        (self.shard,) = self.manifest.shards
        self.block = (folder / self.shard.path).read_bytes()[: self.shard.decoded_bytes]
        index = (folder / f"{self.shard.path}.idx").read_bytes()
        spans = filter(None, (self.shard.block_index, self.shard.sample_index))
        self.frames = [index[span.offset_bytes :][: span.size_bytes] for span in spans]

    def with_block(self, data):
        log = BlockLog()
        log.add(data + bytes(1024), len(data), self.shard.num_samples, content_hash(data))
        table, spans = log.index({}, 0)
        entry = log.entry(path="", split="", **spans)
        facts = {name: getattr(entry, name) for name in ("size_bytes", "decoded_bytes", "checksum", "fingerprint")}
        (self.folder / self.shard.path).write_bytes(data + bytes(1024))
        self._read(replace(self.shard, **facts), [table, *self.frames[1:]])

    def with_frame(self, at, data):
        frames = list(self.frames)
        frames[at] = frames[at][:8] + zstandard.compress(data)
        self._read(self.shard, frames)

    def _read(self, shard, frames):
        spans = [
            Span(offset_bytes=at, size_bytes=len(frame), checksum=digest(frame))
            for at, frame in zip((0, len(frames[0])), frames, strict=False)
        ]
        shards = (replace(shard, **dict(zip(("block_index", "sample_index"), spans, strict=False))),)
        (self.folder / f"{shard.path}.idx").write_bytes(b"".join(frames))
        manifest = replace(self.manifest, shards=shards, fingerprint=fingerprint(shards))
        (self.folder / "manifest.json").write_bytes(encode_manifest(manifest))
        read_all(self.folder)


def block_target(folder, kind):
    dataset = _OneBlock(folder, kind)
    return Target([dataset.block], dataset.with_block)


def index_target(folder, kind, at):
    dataset = _OneBlock(folder, kind)
    return Target([zstandard.decompress(dataset.frames[at][8:])], lambda data: dataset.with_frame(at, data))


def input_target(folder, name, seeds, write, beside=None):
    folder.mkdir(parents=True)
    for other, data in (beside or {}).items():
        (folder / other).write_bytes(data)

    def parse(data):
        (folder / name).write_bytes(data)
        write(folder / next(iter(beside or [name])), folder / "out", overwrite=True, workers=1)

    return Target(seeds, parse)


def answer_target(_):
    def parse(data):
        response = Response(SimpleNamespace(makefile=lambda _: io.BufferedReader(io.BytesIO(data))))
        with contextlib.suppress(http.client.HTTPException), contextlib.closing(response):
            response.begin()
            while response.read_some(3):
                pass

    head = b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 206 Part\r\nConnection: close\r\n"
    bodies = b"Content-Length: 5\r\n\r\nhello", b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n"
    return Target([head + body for body in bodies], parse)


def _foreign_tar(form):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        for name in ("a.txt", "a.cls", "é" * 60 + ".txt"):
            member = tarfile.TarInfo(name)
            member.size = 3
            archive.addfile(member, io.BytesIO(b"abc"))
    return file.getvalue()[:5120]


def _npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _docs(path, out, **options):
    wdsgen.write_docs(path, out, tokenizer="bytes", **options)


def _windows(path, out, **options):
    wdsgen.write_tokens(path, out, seq_len=4, unit_size=16, **options)


_IDS = np.arange(12, dtype="<u2")
_RECORDS = [{"text": "a é", "n": [1.5, None]}, {"input_ids": [1, 2]}, "b"]
_SQUAD = {"data": [{"title": "t", "paragraphs": [{"qas": [{"question": "q", "answers": [{"text": "a"}]}]}]}]}
_ROW = {"page_id": 1, "language": "en", "split": "dev", "question": "q", "answer": 4}
_MEGATRON = struct.pack("<9sQBQQ3i3q3q", b"MMIDIDX", 1, 8, 3, 3, 2, 4, 6, 0, 4, 12, 0, 2, 3)
_LLM_C = struct.pack("<3i1012x", 20240520, 1, 12) + _IDS.tobytes()


def _json(records):
    return ["\n".join(map(json.dumps, records)).encode(), json.dumps(records, indent=1).encode()]


MAKERS = {
    **{f"manifest-{kind}": (manifest_target, kind) for kind in WRITERS},
    **{f"block-{kind}": (block_target, kind) for kind in WRITERS},
    "http-answer": (answer_target,),
    "block-table": (index_target, "windows", 0),
    "index-documents": (index_target, "documents", 1),
    "index-qa": (index_target, "qa", 1),
    "foreign-tar": (
        input_target,
        "a.tar",
        list(map(_foreign_tar, (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT))),
        wdsgen.index,
    ),
    "json-docs": (input_target, "a.json", _json(_RECORDS), _docs),
    "json-qa": (input_target, "a.json", _json([PAGES[1], _SQUAD, _ROW]), wdsgen.write_qa),
    "csv-docs": (input_target, "a.csv", [b'Title\n\nid;text\n1;"a ""b""\nc"\n2;d\n'], _docs),
    "csv-qa": (input_target, "a.csv", [b'id,lang,question,answer\n1.0,en,q,"a, b"\nx,de,q,a\n'], wdsgen.write_qa),
    "token-header": (input_target, "a.npy", [_npy(_IDS), _npy(_IDS.reshape(3, 4)), _LLM_C], _windows),
    "megatron-index": (input_target, "a.idx", [_MEGATRON], _windows, {"a.bin": _IDS.tobytes()}),
    "datatrove-index": (input_target, "a.ds.index", [struct.pack("<3q", 2, 6, 12)], _windows, {"a.ds": _IDS.tobytes()}),
}


def make_target(name, folder):
    make, *arguments = MAKERS[name]
    return make(Path(folder) / name, *arguments)
