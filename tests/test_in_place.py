"""Long uncompressed windows take a path of their own, which must give what the usual one gives."""

import json
import random
import re
from unittest import mock

import numpy as np
import pytest
from corpora import counting_windows, load, manifest_of, plain

import wdsgen
import wdsload

SEQ_LEN = 2000  # With small blocks, two of these do not fit into one.


@pytest.mark.parametrize("highest", [2**16, 2**32])
def test_any_options_give_the_batches_of_the_usual_path(tmp_path, small_blocks, highest):
    generator = random.Random(highest)
    for name, seq_len in (("a", SEQ_LEN), ("b", SEQ_LEN + 333)):
        for part, extra in enumerate((3, 0, SEQ_LEN - 9)):  # A short window shares a block, or has its own.
            ids = np.random.default_rng(part).integers(highest, size=5 * seq_len + 1 + extra)
            sizes = {"seq_len": seq_len, "vocab_size": highest}
            wdsgen.write_tokens(ids, tmp_path / name, compression="none", append=part > 0, **sizes)
    for case in range(40):
        world_size, batch_size = generator.choice([1, 3, 50]), generator.choice([None, 1, 4, 100])
        options = {
            "rank": generator.randrange(world_size),
            "world_size": world_size,
            "layout": generator.choice(["shifted", "hf"]),
            "padding_side": generator.choice(["left", "right"]),
            "last_batch": generator.choice(["short", "pad"] if batch_size else ["short"]),
            "epochs": 2,
            "seed": case,
        }
        data = {name: tmp_path / name for name in "ab"} if case % 2 else tmp_path / "a"
        with mock.patch("wdsload.reader.Prefetcher", None):
            found = list(map(plain, load(data, batch_size, **options)))
        with mock.patch("wdsload.reader.can_read_in_place", return_value=False):
            assert found == list(map(plain, load(data, batch_size, **options)))


def test_they_reach_a_device(tmp_path, small_blocks):
    torch = pytest.importorskip("torch")
    wdsgen.write_tokens(np.arange(9 * SEQ_LEN + 7), tmp_path, seq_len=SEQ_LEN, compression="none")
    batches, expected = (list(wdsload.load(tmp_path, 3, device=device)) for device in ("cpu", None))
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


def test_a_damaged_window_is_an_error_that_names_its_block(tmp_path, small_blocks):
    (shard,) = counting_windows(tmp_path, 6, SEQ_LEN, compression="none").glob("*.tar")
    data = bytearray(shard.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    shard.write_bytes(data)
    with pytest.raises(wdsload.DataError, match=re.escape(f"{shard.name}: block 4 fails its checksum")):
        list(load(tmp_path, 1))


@pytest.mark.parametrize("name", ["num_tokens", "max_length"])
@pytest.mark.parametrize("change", [-SEQ_LEN, -1, 1, 10**9])
def test_a_manifest_that_gives_another_length_is_an_error(tmp_path, small_blocks, name, change):
    manifest = manifest_of(counting_windows(tmp_path, 6, SEQ_LEN, compression="none"))
    manifest["shards"][0][name] += change
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(wdsload.DataError, match="train-000000.tar"):
        list(load(tmp_path, 2))
