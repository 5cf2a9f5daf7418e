import random

import numpy as np
import pytest
import webdataset as wds
from corpora import GPT2, counting_windows, hub_tokenizer, load, plain, real_texts, stored_ids, stored_stream

import wdsgen
import wdsload


def test_windows_are_those_of_a_plain_slicing(tmp_path):
    generator = random.Random(0)
    for case in range(40):
        size, seq_len = generator.randint(2, 90), generator.randint(1, 12)
        stride = generator.randint(1, seq_len)
        wdsgen.write_tokens(np.arange(size), tmp_path / str(case), seq_len=seq_len, stride=stride)
        expected = []
        while not expected or expected[-1][-1] < size - 1:
            expected.append(list(range(size))[len(expected) * stride :][: seq_len + 1])
        assert stored_ids(tmp_path / str(case)) == expected


def test_stride_applies_to_train_only_and_validation_shares_no_token(tmp_path):
    wdsgen.write_tokens(np.arange(100), tmp_path, seq_len=4, stride=2, val_fraction=0.1)
    assert stored_ids(tmp_path)[-1] == [86, 87, 88, 89]
    assert stored_ids(tmp_path, "validation") == [[90, 91, 92, 93, 94], [94, 95, 96, 97, 98], [98, 99]]


def test_both_layouts_pad_the_last_window_by_its_length(tmp_path):
    wdsgen.write_tokens(np.array([5, 6, 7, 8, 9, 0, 9]), tmp_path, seq_len=4, eos_id=0)
    assert plain(load(tmp_path, shuffle=False).batch_at(0)) == {
        "input_ids": [[5, 6, 7, 8], [9, 0, 0, 0]],
        "targets": [[6, 7, 8, 9], [0, 9, -100, -100]],
        "sample_mask": [True, True],
        "source_id": [0, 0],
    }
    assert plain(load(tmp_path, shuffle=False, layout="hf").batch_at(0)) == {
        "input_ids": [[5, 6, 7, 8], [9, 0, 9, 0]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 1, 0]],
        "labels": [[5, 6, 7, 8], [9, 0, 9, -100]],
    }


def test_batches_are_contiguous_int64_tensors_that_stay_valid(tmp_path, small_blocks):
    torch = pytest.importorskip("torch")
    loader = wdsload.load(counting_windows(tmp_path, 3000), batch_size=8, shuffle_buffer=24)
    assert isinstance(loader, wds.DataPipeline)
    batches = list(loader)
    for batch in batches:
        assert all(tensor.is_contiguous() for tensor in batch.values())
        assert [tensor.dtype for tensor in batch.values()] == [torch.int64, torch.int64, torch.bool, torch.int64]
        assert torch.equal(batch["targets"], batch["input_ids"] + 1)
        batch["input_ids"] -= 1
    assert sorted(torch.cat([batch["input_ids"][:, 1] for batch in batches]).tolist()) == list(range(0, 12000, 4))


@pytest.mark.parametrize("name", ["bytes", "chars", GPT2])
def test_the_loader_carries_a_tokenizer_that_decodes_the_text(tmp_path, name):
    texts = [*real_texts()[:5], "naïve ☃ 語"]
    reference = hub_tokenizer(name) if name == GPT2 else None
    wdsgen.write_tokens(texts, tmp_path, seq_len=64, tokenizer=name)
    loader = load(tmp_path)
    tokenizer, stream = loader.tokenizer, stored_stream(tmp_path)
    assert stream == [token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_id]]
    assert tokenizer.decode(stream).split(tokenizer.decode([tokenizer.eos_id]))[:-1] == texts
    assert loader.vocab_size == {"bytes": 257, "chars": len(set("".join(texts))) + 1, GPT2: 50257}[name]
    assert reference is None or tokenizer.encode(texts[-1]) == reference.encode(texts[-1]).ids


@pytest.mark.parametrize("seq_len", [1, 3, 4, 7, 12])
def test_a_shorter_seq_len_gives_every_target_once(tmp_path, seq_len, small_blocks):
    wdsgen.write_tokens(np.arange(1000), tmp_path, seq_len=12, shard_size="2KB", unit_size=3000)
    loader = load(tmp_path, 5, seq_len=seq_len, extra_keys=["sample_id"])
    batches = list(loader)
    inputs, targets, ids = (np.concatenate([b[key] for b in batches]) for key in ("input_ids", "targets", "sample_id"))
    assert len(batches) == len(loader)
    assert inputs.shape[1] == loader.seq_len == seq_len
    assert sorted(targets[targets != -100]) == list(range(1, 1000))
    assert (inputs + 1 == targets)[targets != -100].all()
    assert sorted(ids) == list(range(len(ids)))


def test_random_offsets_over_twice_the_length_reach_every_start_evenly(tmp_path):
    wdsgen.write_tokens(np.arange(8 * 50 + 1), tmp_path, seq_len=16, stride=8)
    loader = load(tmp_path, 49, seq_len=8, random_offset=True, epochs=200)
    rows = np.concatenate([batch["input_ids"] for batch in loader])
    assert (np.diff(rows) == 1).all()
    assert set(rows[:, 0]) == set(range(8 * 49 + 1))
    assert np.bincount(rows[:, 0] % 8)[1:] / len(rows) == pytest.approx(1 / 9, abs=0.012)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random_offset": True}, "--seq-len 2T --stride T"),
        ({"seq_len": 5}, "stores 4"),
        ({"split": "test"}, "has no split 'test'"),
        ({"languages": ["de"]}, "languages names 'de'"),
        ({"max_length": 2}, "max_length applies to documents and qa"),
        ({"whole_pages": True}, "whole_pages applies to qa"),
        ({"teacher": True}, "wdsgen teacher"),
        ({"extra_keys": ["position_ids"]}, "need document starts"),
        ({"shufle": True}, "Did you mean 'shuffle'"),
        ({"batch_size": 0}, "from 1 up"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"last_batch": "keep"}, "Choose one of"),
        ({"cache_size": "1GB"}, "needs cache_dir"),
    ],
)
def test_an_option_that_cannot_apply_is_refused_at_load(tmp_path, options, message):
    with pytest.raises(wdsload.OptionError, match=message):
        load(counting_windows(tmp_path, 3), **options)


def test_batch_shape_names_only_what_every_batch_shares(tmp_path):
    short, long = counting_windows(tmp_path / "short", 10), counting_windows(tmp_path / "long", 10, seq_len=8)
    assert load(long, 4).batch_shape == (None, 8)
    assert load(long, 4, last_batch="pad", seq_len=2).batch_shape == (4, 2)
    assert load({"short": short, "long": long}, 4, last_batch="drop").batch_shape == (4, None)
