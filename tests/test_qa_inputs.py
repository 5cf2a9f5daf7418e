"""`wdsgen qa` on pages, flat rows and SQuAD."""

import json
from pathlib import Path

import numpy as np
import pytest
from corpora import XLMR, hub_tokenizer, load, stored_samples, write_jsonl

import wdsgen
from wdsload import InputError

XQUAD = Path(__file__).parents[2] / "shared" / "data" / "xquad"
ROWS = [
    {"page_id": 7, "domain": "a.com", "question": "Who?", "answer": "You, me"},
    {"page_id": 3, "domain": "b.org", "question": "Où?", "answer": "Ici"},
    {"page_id": 7, "domain": "a.com", "question": "When?", "answer": "Now"},
]
PAGES = [(7, "a.com", ["Who?", "When?"], ["You, me", "Now"]), (3, "b.org", ["Où?"], ["Ici"])]


def page(id_, *questions, **fields):
    return {"id": id_, "qa_pairs": [{"question": text, "answer": text.upper()} for text in questions], **fields}


def pages_of(path, split="train"):
    records = [sample["mp"] for sample in stored_samples(path, split)]
    return [(record["id"], record["domain"], record["questions"], record["answers"]) for record in records]


def shelves_of(path):
    return [
        (split, sample["language"], sample["mp"]["id"])
        for split in ("train", "validation", "test")
        for sample in stored_samples(path, split)
    ]


def test_mfaq_folders_give_language_and_split(tmp_path, cli):
    for number, name in enumerate(["de/train", "de/valid", "en/train"]):
        write_jsonl(tmp_path / "mfaq" / "data" / f"{name}.jsonl", [page(number, "a", "b", domain="x.de")])
    (tmp_path / "mfaq" / "README.md").write_text("# MFAQ")
    cli("qa", tmp_path / "mfaq", "-o", tmp_path / "out")
    assert shelves_of(tmp_path / "out") == [("train", "de", 0), ("train", "en", 2), ("validation", "de", 1)]
    assert pages_of(tmp_path / "out", "validation") == [(1, "x.de", ["a", "b"], ["A", "B"])]


def test_an_option_beats_a_field_and_a_field_beats_the_path(tmp_path):
    path = write_jsonl(tmp_path / "de" / "train.jsonl", [page(1, "a", language="FR", split="dev"), page(2, "a")])
    wdsgen.write_qa(path, tmp_path / "a")
    assert shelves_of(tmp_path / "a") == [("train", "de", 2), ("validation", "fr", 1)]
    wdsgen.write_qa(path, tmp_path / "b", language="es", split="test")
    assert shelves_of(tmp_path / "b") == [("test", "es", 1), ("test", "es", 2)]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "frame"])
def test_flat_rows_gather_into_pages(tmp_path, form):
    source = tmp_path / f"rows.{form}"
    if form == "jsonl":
        write_jsonl(source, ROWS)
    elif form == "csv":
        rows = "7.0;a.com;Who?;You, me\r\n3;b.org;Où?;Ici\r\n;;;\r\n7;a.com;When?;Now"
        source.write_bytes(f"\ufeffOur FAQ\r\n\r\nPage ID;Domain;QUESTION;Answer\r\n{rows}".encode())
    elif form == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(
            pytest.importorskip("pyarrow").Table.from_pylist(ROWS), source
        )
    else:
        source = pytest.importorskip("pandas").DataFrame(ROWS)
    wdsgen.write_qa(source, tmp_path / "out")
    assert pages_of(tmp_path / "out") == PAGES


def test_pages_are_read_as_datasets_and_pandas_hold_them(tmp_path):
    as_columns = {"id": np.int64(1), "domain": float("nan"), "qa_pairs": {"question": ["a", "b"], "answer": ["c", "d"]}}
    as_array = {"id": 2, "qa_pairs": np.array([{"question": "e", "answer": "f"}])}
    wdsgen.write_qa([as_columns, as_array], tmp_path)
    assert pages_of(tmp_path) == [(1, None, ["a", "b"], ["c", "d"]), (2, None, ["e"], ["f"])]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_squad_paragraph_is_a_page_and_a_bad_one_goes_alone(tmp_path, indent):
    good = [{"question": "q1", "answers": [{"text": "a1"}, {"text": "x"}]}, {"question": "q2", "answers": []}]
    paragraphs = [{"qas": good}, {"qas": [{"answers": []}]}, {"qas": good[:1]}]
    path = tmp_path / "squad.de.json"
    path.write_text(json.dumps({"version": "2", "data": [{"title": "Ulm", "paragraphs": paragraphs}]}, indent=indent))
    with pytest.raises(InputError, match="squad.de.json, line 1, article 1, paragraph 2: it has no field 'question'"):
        wdsgen.write_qa(path, tmp_path / "out")
    summary = wdsgen.write_qa(path, tmp_path / "out", skip_bad=True)
    assert pages_of(tmp_path / "out") == [("Ulm/0", "Ulm", ["q1"], ["a1"]), ("Ulm/2", "Ulm", ["q1"], ["a1"])]
    assert summary.counts == {"bad records skipped": 1, "pairs with an empty side skipped": 1}
    assert summary.manifest.shards[0].language == "de"


def test_distinct_pages_get_distinct_ids_and_keep_the_original(tmp_path):
    ids = {"de": [5, 6, "x", 2**63, 2**70, -(2**63)], "en": [5, "x", "6", None]}
    for language, values in ids.items():
        pages = [page(id_, f"{language}{at}", f"{language}{at}") for at, id_ in enumerate(values)]
        write_jsonl(tmp_path / "in" / f"{language}.jsonl", pages)
    wdsgen.write_qa(tmp_path / "in", tmp_path / "out")
    assert [id_ for id_, *_ in pages_of(tmp_path / "out")] == [*ids["de"][:4], str(2**70), -(2**63), *ids["en"]]
    seen = {pair for b in load(tmp_path / "out") for pair in zip(b["question"], b["page_id"].tolist(), strict=True)}
    assert len(seen) == len({id_ for _, id_ in seen}) == 10
    assert ("de1", 6) in seen


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("page_id,question,answer\n1,a,b\n,c,d\n", "line 3: its page id is empty"),
        ("page_id,question,answer\n1.23E+17,a,b\n", "line 2: .*rounded by a spreadsheet"),
        ("question,answer\na,b\n", "line 1: no column is named 'page_id'.*--page-id-field"),
    ],
)
def test_a_page_id_that_cannot_be_trusted_is_an_error(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        wdsgen.write_qa(tmp_path / "a.csv", tmp_path / "out")


def test_validation_takes_whole_pages(tmp_path):
    wdsgen.write_qa([page(n, f"a{n}", f"b{n}") for n in range(300)], tmp_path, val_fraction=0.2)
    train, held_out = pages_of(tmp_path), pages_of(tmp_path, "validation")
    assert sorted(train + held_out) == [(n, None, [f"a{n}", f"b{n}"], [f"A{n}", f"B{n}"]) for n in range(300)]
    assert 40 < len(held_out) < 80


def stored_texts(path):
    return [
        ids.tolist()
        for sample in stored_samples(path)
        for ids in np.split(sample["tokens.npy"], np.cumsum(sample["mp"]["lengths"])[:-1])
    ]


def test_prefixes_and_truncation_keep_the_special_tokens(tmp_path):
    tokenizer, long = hub_tokenizer(XLMR), "word " * 30
    pages = [{"id": 1, "qa_pairs": [{"question": "Why?", "answer": long}]}]
    summary = wdsgen.write_qa(pages, tmp_path, tokenizer=XLMR, question_prefix="q: ", answer_prefix="a: ", max_length=9)
    answer = tokenizer.encode("a: " + long).ids
    assert stored_texts(tmp_path) == [tokenizer.encode("q: Why?").ids, answer[:8] + answer[-1:]]
    assert summary.counts == {"texts truncated": 1, "tokens cut off": len(answer) - 9}


@pytest.mark.skipif(not XQUAD.is_dir(), reason="XQuAD is not beside the checkout")
def test_xquad_comes_back_pair_for_pair(tmp_path):
    tokenizer, files = hub_tokenizer(XLMR), sorted(XQUAD.glob("*.json"))
    summary = wdsgen.write_qa(XQUAD, tmp_path, tokenizer=XLMR)
    texts = [
        text
        for file in files
        for article in json.loads(file.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for pair in paragraph["qas"]
        for text in (pair["question"], pair["answers"][0]["text"])
    ]
    assert [shard.language for shard in summary.manifest.shards] == [file.suffixes[0][1:] for file in files]
    assert stored_texts(tmp_path) == [encoding.ids for encoding in tokenizer.encode_batch(texts)]
