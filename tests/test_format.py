import io
import json
import random
import re
import shutil
import struct
import subprocess
import tarfile

import msgpack
import numpy as np
import pytest
import webdataset as wds
import xxhash
import zstandard
from corpora import counting_windows, load, manifest_of, real_texts, stored_ids, stored_stream

import wdsgen
import wdsload

CODECS = ["zstd", "gzip", "none"]


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize("highest", [65_535, 65_536, 2**32 - 1])
def test_every_token_comes_back_exactly(tmp_path, compression, highest):
    ids = np.append(np.random.default_rng(0).integers(0, highest, 100_000), highest)
    wdsgen.write_tokens(ids, tmp_path, seq_len=300, compression=compression, shard_size="150KB")
    assert manifest_of(tmp_path)["content"]["dtype"] == ("uint16" if highest < 65_536 else "uint32")
    assert stored_stream(tmp_path) == ids.tolist()
    batches = list(load(tmp_path, 7, shuffle=False))
    inputs, targets = (np.concatenate([batch[key] for batch in batches]).ravel() for key in ("input_ids", "targets"))
    assert targets[targets != -100].tolist() == ids[1:].tolist()
    assert inputs[targets != -100].tolist() == ids[:-1].tolist()
    assert wdsgen.verify(tmp_path)["num_samples"] == 334


def test_ids_that_widen_late_come_back_exactly(tmp_path):
    ids = np.append(np.arange(2_200_000) % 60_000, [70_000, 1, 2])
    wdsgen.write_tokens(ids, tmp_path, seq_len=1000)
    targets = np.concatenate([batch["targets"] for batch in load(tmp_path, 64, shuffle=False)]).ravel()
    assert np.array_equal(targets[targets != -100], ids[1:])


@pytest.mark.parametrize("compression", CODECS)
def test_tar_zstd_and_stock_webdataset_read_the_shards(tmp_path, compression):
    if compression == "zstd" and not shutil.which("zstd"):
        pytest.skip("the zstd program is not installed")
    wdsgen.write_tokens(real_texts(), tmp_path, seq_len=512, tokenizer="bytes", compression=compression)
    (shard,) = tmp_path.glob("train-*.tar" + {"zstd": ".zst", "gzip": ".gz", "none": ""}[compression])
    listing = subprocess.run(["tar", "-tf", shard], capture_output=True, text=True, check=True)
    url = f"pipe:zstd -dc {shard}" if compression == "zstd" else str(shard)
    samples = list(wds.WebDataset(url, shardshuffle=False).decode())
    assert not listing.stderr
    assert listing.stdout.split() == [f"{s['__key__']}.{name}.npy" for s in samples for name in ("tokens", "starts")]
    assert [sample["tokens.npy"].tolist() for sample in samples] == stored_ids(tmp_path)


def test_a_reader_written_from_the_specification_finds_any_block(tmp_path):
    counting_windows(tmp_path, 1000)
    (shard,) = manifest_of(tmp_path)["shards"]
    data, span = (tmp_path / shard["path"]).read_bytes(), shard["block_index"]
    frame = data[span["offset_bytes"] :][: span["size_bytes"]]
    assert struct.unpack("<II", frame[:8]) == (0x184D2A57, len(frame) - 8)
    assert xxhash.xxh3_64_hexdigest(frame) == span["checksum"]
    table = {k: np.frombuffer(v, dtype) for k, (dtype, v) in msgpack.unpackb(zstandard.decompress(frame[8:])).items()}
    stored = data[int(table["stored_bytes"][:3].sum()) :][: table["stored_bytes"][3]]
    assert xxhash.xxh3_64_intdigest(stored) % 2**32 == table["checksum"][3]
    assert zstandard.get_frame_parameters(stored).has_checksum
    with tarfile.open(fileobj=io.BytesIO(zstandard.decompress(stored))) as block:
        first = np.load(io.BytesIO(block.extractfile(block.next()).read()))
    assert first[0] == 4 * table["num_samples"][:3].sum()


def damaged_copies(data, generator):
    for size in [0, 1, len(data) - 1, *generator.sample(range(len(data)), 25)]:
        yield data[:size]
    for place in [0, 4, len(data) - 1, *generator.sample(range(len(data)), 60)]:
        yield data[:place] + bytes([data[place] ^ 1 << generator.randrange(8)]) + data[place + 1 :]
    yield data + b"\0"


@pytest.mark.parametrize("compression", CODECS)
def test_every_truncation_and_bit_flip_is_an_error_that_names_the_shard(tmp_path, compression, small_blocks):
    counting_windows(tmp_path, 40, compression=compression)
    for file in tmp_path.glob("train-*"):
        sound = file.read_bytes()
        for damaged in damaged_copies(sound, random.Random(0)):
            file.write_bytes(damaged)
            with pytest.raises(wdsload.DataError, match=re.escape(file.name)):
                list(load(tmp_path))
            with pytest.raises(wdsload.DataError, match=re.escape(file.name)):
                wdsgen.verify(tmp_path)
        file.write_bytes(sound)


def test_swapped_and_missing_shards_are_errors(tmp_path):
    counting_windows(tmp_path, 1024, compression="none", shard_size="300KB")
    first, second = tmp_path / "train-000000.tar", tmp_path / "train-000001.tar"
    one, other = first.read_bytes(), second.read_bytes()
    assert len(one) == len(other)
    first.write_bytes(other), second.write_bytes(one)
    with pytest.raises(wdsload.DataError, match=r"train-00000[01].tar: block"):
        list(load(tmp_path))
    first.write_bytes(one), second.unlink()
    with pytest.raises(wdsload.NotFoundError, match="train-000001.tar does not exist"):
        list(load(tmp_path))


def test_the_fingerprint_is_of_the_content_and_not_of_its_compression(tmp_path):
    prints = {manifest_of(counting_windows(tmp_path / c, 300, compression=c))["fingerprint"] for c in CODECS}
    assert len(prints) == 1
    assert manifest_of(counting_windows(tmp_path / "other", 300, first=1))["fingerprint"] not in prints


def test_a_later_format_version_asks_for_an_upgrade(tmp_path):
    manifest = manifest_of(counting_windows(tmp_path, 3))
    (tmp_path / "manifest.json").write_text(json.dumps({**manifest, "version": 2}))
    with pytest.raises(wdsload.DataError, match="Upgrade wdskit"):
        load(tmp_path)
