import itertools
from collections import Counter

import numpy as np
import pytest
from corpora import XLMR, hub_tokenizer, load, numbered_pages

import wdsgen
import wdsload

PAGES = numbered_pages({"de": 30, "en": 70})


@pytest.fixture
def faq(tmp_path, small_blocks):
    wdsgen.write_qa(PAGES, tmp_path, shard_size="4KB")
    return tmp_path


def test_batches_hold_batch_size_pairs_with_each_pages_pairs_together(faq):
    for rank in range(3):
        batches = list(load(faq, 8, rank=rank, world_size=3))
        assert {len(batch["question"]) for batch in batches[:-2]} == {8}
        for batch in batches:
            runs = [page for page, _ in itertools.groupby(batch["page_id"].tolist())]
            assert len(runs) == len(set(runs))
            assert [int(question.split(".")[0]) for question in batch["question"]] == batch["page_id"].tolist()
            assert batch["source_id"].tolist() == (batch["page_id"] >= 30).tolist()


@pytest.mark.parametrize("options", [{"shuffle": False}, {"whole_pages": True}])
@pytest.mark.parametrize("world_size", [1, 3, 40])
def test_whole_pages_are_never_split_between_batches_or_ranks(faq, options, world_size):
    ranks = [list(load(faq, 8, rank=rank, world_size=world_size, **options)) for rank in range(world_size)]
    batches = [batch["page_id"][batch["sample_mask"]].tolist() for step in zip(*ranks, strict=True) for batch in step]
    pages = [item for batch in batches for item in Counter(batch).items()]
    assert max(map(len, batches)) <= 8
    assert (sorted(pages) if "whole_pages" in options else pages) == [(p["id"], len(p["qa_pairs"])) for p in PAGES]


def test_a_page_larger_than_the_batch_is_an_error_at_load_that_names_the_size(faq):
    with pytest.raises(wdsload.OptionError, match="batch_size=5 or more"):
        load(faq, 4, whole_pages=True)


def test_single_domain_takes_each_domains_pages_in_turn(faq):
    loader, by_domain = load(faq, 5, single_domain=True), {}
    for _ in range(20):
        pages = {page for batch in loader for page in batch["page_id"].tolist()}
        domains = [(PAGES[page]["language"], PAGES[page]["domain"]) for page in pages]
        assert sorted(domains) == sorted({(page["language"], page["domain"]) for page in PAGES})
        for domain, page in zip(domains, pages, strict=True):
            by_domain.setdefault(domain, []).append(page)
    for domain, turns in by_domain.items():
        own = [page["id"] for page in PAGES if (page["language"], page["domain"]) == domain]
        assert sorted(turns[: len(own)]) == own


def test_a_single_sample_is_a_page(faq):
    pages = list(load(faq, None, shuffle=False))
    assert [page["question"] for page in pages] == [[pair["question"] for pair in page["qa_pairs"]] for page in PAGES]


@pytest.mark.parametrize("side", ["right", "left"])
def test_padded_and_cut_pairs_equal_the_tokenizers_own(tmp_path, side):
    tokenizer = type(hub_tokenizer(XLMR)).from_str(hub_tokenizer(XLMR).to_str())
    texts = ["Wie spät ist es?", "Why?", "Это очень длинный вопрос, который придётся обрезать, не так ли?"]
    pairs = [{"question": text, "answer": text[::-1]} for text in texts]
    wdsgen.write_qa([{"id": 7, "qa_pairs": pairs}], tmp_path, tokenizer=XLMR, question_prefix="q: ")
    loader = load(tmp_path, max_length=12, padding_side=side)
    (batch,) = loader
    tokenizer.enable_truncation(12)
    tokenizer.enable_padding(direction=side, pad_id=1)
    for name, prefix in (("question", "q: "), ("answer", "")):
        expected = tokenizer.encode_batch([prefix + pair[name] for pair in pairs])
        assert batch[f"{name}_input_ids"].tolist() == [encoding.ids for encoding in expected]
        assert batch[f"{name}_attention_mask"].tolist() == [encoding.attention_mask for encoding in expected]
    assert batch["page_id"].dtype == np.int64
    assert loader.stats["rows_cut"] == 1


def test_pad_collate_keeps_the_page_id_that_load_made(tmp_path):
    wdsgen.write_qa([{"id": "abc", "qa_pairs": [{"question": "q", "answer": "a"}]}], tmp_path, tokenizer="bytes")
    (direct,), (staged,) = load(tmp_path, 1), load(tmp_path, None).compose(wdsload.pad_collate(1, tensors="numpy"))
    assert staged["page_id"].tolist() == direct["page_id"].tolist()
