import itertools
import random
from collections import Counter

import numpy as np
import pytest
from corpora import GPT2, hub_tokenizer, load, plain, real_texts, stored_ids, stored_samples

import wdsgen
import wdsload

END = 9


@pytest.fixture(params=["arena", "lists"])
def short(request, tmp_path, monkeypatch):
    """Two documents whose pad id is their end id, read through each kind of shelf."""
    if request.param == "lists":
        monkeypatch.setattr("wdsload.format.tokens.most_sample_bytes", lambda *_: 1 << 30)
    wdsgen.write_docs([[1, 2, END, 4, 5, END], [6, 7, END]], tmp_path, eos_id=END)
    return tmp_path


X = -100


@pytest.mark.parametrize(
    ("options", "inputs", "mask", "labels"),
    [
        ({}, [[1, 2, 9, 4, 5], [6, 7, 9, 9, 9]], [[1] * 5, [1, 1, 0, 0, 0]], [[2, 9, 4, 5, 9], [7, 9, X, X, X]]),
        (
            {"padding_side": "left", "pad_id": -1},
            [[1, 2, 9, 4, 5], [-1, -1, -1, 6, 7]],
            [[1] * 5, [0, 0, 0, 1, 1]],
            [[2, 9, 4, 5, 9], [X, X, X, 7, 9]],
        ),
        ({"max_length": 3}, [[1, 2, 9], [6, 7, 9]], [[1, 1, 1], [1, 1, 0]], [[2, 9, 9], [7, 9, X]]),
        (
            {"layout": "hf", "max_length": 4},
            [[1, 2, 9, 9], [6, 7, 9, 9]],
            [[1] * 4, [1, 1, 1, 0]],
            [[1, 2, 9, 9], [6, 7, 9, X]],
        ),
        (
            {"layout": "hf", "max_length": 5, "padding_side": "left"},
            [[1, 2, 9, 4, 9], [9, 9, 6, 7, 9]],
            [[1] * 5, [0, 0, 1, 1, 1]],
            [[1, 2, 9, 4, 9], [X, X, X, 7, 9]],
        ),
    ],
)
def test_only_padding_is_masked_and_a_cut_keeps_the_end_token(short, options, inputs, mask, labels):
    loader = load(short, shuffle=False, **options)
    (batch,) = map(plain, loader)
    assert (batch["input_ids"], batch["attention_mask"]) == (inputs, mask)
    assert batch.get("targets", batch.get("labels")) == labels
    assert loader.stats["rows_cut"] == ("max_length" in options)
    assert loader.stats["padding_tokens"] == mask[1].count(0)


def test_padding_to_a_multiple_and_to_a_fixed_length(short):
    assert load(short, pad_to_multiple_of=4).batch_at(0)["input_ids"].shape == (2, 8)
    batch = load(short, 3, padding="max_length", max_length=70_000, padding_side="left", last_batch="pad").batch_at(0)
    assert batch["attention_mask"].shape == (3, 70_000)
    assert sorted(batch["attention_mask"].sum(axis=1)) == [0, 2, 5]


@pytest.mark.parametrize("max_length", [3, 64, 1000])
def test_long_documents_are_split_or_truncated_however_they_arrive(tmp_path, max_length, monkeypatch):
    monkeypatch.setattr("wdsgen.inputs.documents.PIECE_CHARS", 300)
    monkeypatch.setattr("wdsgen.batching.BATCH_SIZE", 700)
    texts = [text[: random.Random(text).randint(1, 4000)] for text in real_texts()[:12]] + ["x" * max_length]
    whole = [[*text.encode(), 256] for text in texts]
    wdsgen.write_docs(texts, tmp_path / "split", tokenizer="bytes", max_length=max_length)
    pieces = stored_ids(tmp_path / "split")
    assert [token for piece in pieces for token in piece] == [token for ids in whole for token in ids]
    assert len(pieces) == sum(-(-len(ids) // max_length) for ids in whole)
    assert all(2 <= len(piece) <= max_length and 256 not in piece[:-1] for piece in pieces)

    cut = wdsgen.write_docs(texts, tmp_path / "cut", tokenizer="bytes", max_length=max_length, overflow="truncate")
    assert stored_ids(tmp_path / "cut") == [[*ids[:-1][: max_length - 1], 256] for ids in whole]
    assert cut.counts["tokens cut off"] == sum(max(0, len(ids) - max_length) for ids in whole)


def test_a_document_larger_than_a_block_comes_back_whole(tmp_path):
    documents = [list(range(n)) for n in (5, 200_000, 7)]
    wdsgen.write_docs(documents, tmp_path)
    assert [sample["input_ids"].tolist() for sample in load(tmp_path, None, shuffle=False, layout="hf")] == documents


@pytest.fixture(scope="module")
def paragraphs():
    return [paragraph for text in real_texts() for paragraph in text.split("\n\n") if paragraph.strip()]


def test_length_groups_waste_little_stay_shuffled_and_match_across_ranks(tmp_path, paragraphs):
    wdsgen.write_docs(paragraphs, tmp_path, tokenizer="bytes", max_length=1024)
    loaders = [load(tmp_path, 4, group_by_length=True, rank=rank, world_size=2) for rank in range(2)]
    widths = np.array([[batch["input_ids"].shape[1] for batch in loader] for loader in loaders])
    assert max(loader.stats["padding_fraction"] for loader in loaders) < 0.05
    assert widths.max(axis=0).sum() < 1.03 * widths.mean(axis=0).sum()
    assert abs(np.corrcoef(np.arange(widths.shape[1]), widths[0])[0, 1]) < 0.2


@pytest.mark.parametrize("options", [{}, {"group_by_length": True, "pad_to_multiple_of": 64, "layout": "hf"}])
def test_no_batch_is_over_its_token_budget(tmp_path, paragraphs, options):
    wdsgen.write_docs(paragraphs, tmp_path, tokenizer="bytes", max_length=512)
    for rank in range(3):
        loader = wdsload.load(tmp_path, max_tokens=2048, rank=rank, world_size=3, tensors="numpy", **options)
        sizes = [batch["input_ids"].size for batch in loader]
        assert 1200 < np.mean(sizes) <= max(sizes) <= 2048
    with pytest.raises(wdsload.OptionError, match="max_tokens=51[12] or more"):
        wdsload.load(tmp_path, max_tokens=300, tensors="numpy", **options)


def documents_in(path):
    for sample in stored_samples(path):
        ids = sample["tokens.npy"]
        yield from map(tuple, np.split(ids, np.flatnonzero(np.unpackbits(sample["starts.npy"]))[1:]))


def test_best_fit_cuts_no_document_that_fits_and_loses_no_token(tmp_path, paragraphs, monkeypatch):
    monkeypatch.setattr("wdsgen.packing.BEST_FIT_TOKENS", 150_000)
    texts = [*paragraphs, "x" * 512, "y" * 513]
    wdsgen.write_tokens(texts, tmp_path, seq_len=512, tokenizer="bytes", pack="best-fit")
    whole, stored = [(*text.encode(), 256) for text in texts], Counter(documents_in(tmp_path))
    assert not Counter(ids for ids in whole if len(ids) <= 513) - stored
    assert Counter(token for ids in stored.elements() for token in ids) == Counter(
        token for ids in whole for token in ids
    )
    loader = load(tmp_path, 16)
    assert sum(len(batch["input_ids"]) for batch in loader) * 512 < 1.01 * loader.stats["tokens"]


def test_position_ids_and_cu_seq_lens_follow_stored_starts_and_not_end_tokens(tmp_path):
    wdsgen.write_tokens([[1, END, 3], [4, 5], [6, 7, 8]], tmp_path, seq_len=4, eos_id=END)
    keys = ("position_ids", "cu_seq_lens")
    batch = plain(load(tmp_path, shuffle=False, extra_keys=keys).batch_at(0))
    assert batch["input_ids"] == [[1, END, 3, 4], [5, 6, 7, END]]
    assert batch["targets"] == [[END, 3, X, 5], [X, 7, 8, X]]
    assert (batch["position_ids"], batch["cu_seq_lens"]) == ([[0, 1, 2, 0], [0, 0, 1, 0]], [0, 3, 4, 5, 7, 8])
    batch = load(tmp_path, shuffle=False, extra_keys=keys, layout="hf").batch_at(0)
    assert batch["cu_seq_lens_q"].dtype == np.int32
    assert plain(batch) == {
        "input_ids": [[1, END, 3, 4], [5, 6, 7, 8]],
        "labels": [[X, END, 3, X], [X, X, 7, 8]],
        "position_ids": [[0, 1, 2, 0], [0, 0, 1, 2]],
        **{f"cu_seq_lens_{side}": [0, 3, 4, 5, 8] for side in "qk"},
        **{f"max_length_{side}": 3 for side in "qk"},
        "use_cache": False,
    }
    pieces = plain(load(tmp_path, shuffle=False, extra_keys=keys, seq_len=2, padding_side="left").batch_at(0))
    assert pieces["targets"] == [[END, 3], [X, 5], [X, 7], [X, 8]]


@pytest.mark.parametrize("pack", ["concat", "best-fit"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_packed_row_has_the_loss_of_its_documents_one_by_one(tmp_path, paragraphs, pack, architecture):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    hub_tokenizer(GPT2)
    wdsgen.write_tokens(paragraphs[:40], tmp_path, seq_len=96, tokenizer=GPT2, pack=pack)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(architecture, vocab_size=50257, initializer_range=0.5, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    batch = wdsload.load(tmp_path, 3, layout="hf", extra_keys=["position_ids"]).batch_at(0)

    def losses(logits, labels):
        return torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="none")

    with torch.no_grad():
        packed = losses(model(**batch).logits.flatten(0, 1), batch["labels"].flatten())
        edges = batch["cu_seq_lens_q"].tolist()
        assert len(edges) > 5
        for start, stop in itertools.pairwise(edges):
            ids, labels = (batch[key].flatten()[start:stop] for key in ("input_ids", "labels"))
            assert torch.allclose(packed[start : stop - 1], losses(model(ids[None]).logits[0], labels), atol=1e-3)


@pytest.mark.parametrize("layout", ["shifted", "hf"])
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"max_length": 2}])
def test_a_rank_with_no_row_gets_a_filler_with_every_key(short, layout, options):
    settings = {"layout": layout, "extra_keys": ["position_ids", "cu_seq_lens"], **options}
    (batch,) = load(short, rank=9, world_size=10, **settings)
    assert list(batch) == list(load(short, **settings).batch_at(0))
    assert batch.get("targets", batch.get("labels")).tolist() == [[X]]


@pytest.mark.parametrize("seq_len", [1000, 70_000])
def test_position_ids_count_on_in_large_batches_and_long_rows(tmp_path, seq_len):
    documents = [np.arange(length) for length in (69_000, 3, 999, 50_000, 1, 70_000, 20_001)]
    wdsgen.write_tokens(documents, tmp_path, seq_len=seq_len)
    for batch in load(tmp_path, 80, extra_keys="position_ids", last_batch="pad", pad_id=-1):
        ids, is_real = batch["input_ids"], batch["input_ids"] >= 0
        # Each id is its place in its document, and a row's first document may have begun before the row.
        assert (batch["position_ids"] == np.minimum(ids, np.arange(seq_len)))[is_real].all()


@pytest.mark.parametrize("lengths", [[300, 400, 448], [100, 700, 400], [700, 100, 400], [400, 100, 700], [100, 400]])
def test_documents_are_found_in_a_block_whether_or_not_they_take_equal_room(tmp_path, lengths):
    """100, 400 and 700 tokens take two, three and four tar records, so such a block looks like three of three."""
    documents = [list(range(at, at + length)) for at, length in enumerate(lengths)]
    wdsgen.write_docs(documents, tmp_path)
    assert [sample["input_ids"].tolist() for sample in load(tmp_path, None, shuffle=False, layout="hf")] == documents
