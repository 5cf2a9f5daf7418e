"""Token files in other tools' layouts come back token for token."""

import itertools
import struct

import numpy as np
import pytest
from corpora import load, manifest_of, stored_ids, stored_stream

import wdsgen
from wdsgen.inputs import token_files
from wdsload import InputError


def documents(highest, count=60):
    generator = np.random.default_rng(0)
    return [generator.integers(0, highest, generator.integers(2, 40)).tolist() for _ in range(count)]


def joined(lists):
    return list(itertools.chain.from_iterable(lists))


def megatron_index(docs, dtype):
    """Each document is two sequences."""
    lengths = np.array([length for doc in docs for length in (1, len(doc) - 1)], "<i4")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(docs) + 1)
    return head + lengths.tobytes() + pointers.tobytes() + (2 * np.arange(len(docs) + 1, dtype="<i8")).tobytes()


def write_indexed(folder, tool, docs, dtype):
    name, index_name = ("a.bin", "a.idx") if tool == "megatron" else ("a.ds", "a.ds.index")
    np.array(joined(docs), dtype).tofile(folder / name)
    ends = np.cumsum(list(map(len, docs))).astype("<u8").tobytes()
    (folder / index_name).write_bytes(megatron_index(docs, dtype) if tool == "megatron" else ends)
    return folder / name, folder / index_name


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(token_files, "CHUNK_TOKENS", 70)


@pytest.mark.parametrize("unit_size", [500, None])
@pytest.mark.parametrize(
    ("form", "dtype", "highest"),
    [
        ("raw.bin", "uint16", 50_257),
        ("raw.bin", "int64", 200_000),
        ("raw.npy", "uint32", 100_000),
        ("saved.npy", ">i4", 100_000),
        ("llm.bin", "uint16", 50_257),
        ("llm.bin", "uint32", 128_256),
    ],
)
def test_a_stream_of_ids_comes_back_exactly(tmp_path, form, dtype, highest, unit_size):
    ids, path = np.array(joined(documents(highest)), dtype), tmp_path / form
    header = np.zeros(256 if form == "llm.bin" else 0, "<i4")
    header[:3] = [20240520 if dtype == "uint16" else 20240801, 1, len(ids)][: len(header)]
    if form == "saved.npy":
        np.save(path, ids)
    else:
        path.write_bytes(header.tobytes() + ids.tobytes())
    given = dtype if form.startswith("raw") else None
    wdsgen.write_tokens(path, tmp_path / "out", seq_len=16, dtype=given, unit_size=unit_size)
    assert stored_stream(tmp_path / "out") == ids.tolist()
    assert manifest_of(tmp_path / "out")["content"]["vocab_size"] == int(ids.max()) + 1


@pytest.mark.parametrize("unit_size", [30, 700, None])
@pytest.mark.parametrize(
    ("tool", "dtype"), [("megatron", "<u2"), ("megatron", "<i4"), ("datatrove", "<u2"), ("datatrove", "<u4")]
)
def test_an_index_gives_the_documents(tmp_path, tool, dtype, unit_size):
    docs = documents(60_000 if dtype == "<u2" else 250_000, 25)
    docs.insert(9, list(range(200)))
    (folder := tmp_path / "in").mkdir()
    write_indexed(folder, tool, docs, dtype)
    wdsgen.write_docs(folder, tmp_path / "docs", unit_size=unit_size)
    assert stored_ids(tmp_path / "docs") == docs
    wdsgen.write_tokens(folder, tmp_path / "windows", seq_len=16, unit_size=unit_size)
    assert stored_stream(tmp_path / "windows") == joined(docs)


def test_windows_know_where_the_documents_start(tmp_path):
    path, _ = write_indexed(tmp_path, "megatron", [[5, 5, 5], [5, 5], [5, 5, 5, 5]], "<u2")
    wdsgen.write_tokens(path, tmp_path / "out", seq_len=8)
    (batch,) = load(tmp_path / "out", 1, extra_keys=["position_ids"])
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 1, 2]]


def test_equal_documents_of_a_token_file_land_on_one_side(tmp_path):
    path, _ = write_indexed(tmp_path, "datatrove", documents(1000) * 3, "<u2")
    wdsgen.write_docs(path, tmp_path / "out", val_fraction=0.5)
    train, held_out = (set(map(tuple, stored_ids(tmp_path / "out", split))) for split in ("train", "validation"))
    assert len(train) + len(held_out) == len(train | held_out) == 60


@pytest.mark.parametrize("tool", ["megatron", "datatrove"])
@pytest.mark.parametrize("which", [0, 1])
def test_a_cut_file_or_index_is_an_error(tmp_path, tool, which):
    paths = write_indexed(tmp_path, tool, documents(1000), "<u2")
    paths[which].write_bytes(paths[which].read_bytes()[:-8])
    with pytest.raises(InputError, match=f"{paths[0].name}.* cut"):
        wdsgen.write_docs(paths[0], tmp_path / "out")


def test_rows_of_an_array_and_token_lists_are_documents(tmp_path):
    rows = np.arange(70_000, 70_300).reshape(25, 12)
    np.save(tmp_path / "a.npy", rows)
    for inputs in (tmp_path / "a.npy", rows, rows.tolist(), [{"input_ids": row} for row in rows]):
        wdsgen.write_docs(inputs, tmp_path / "out", overwrite=True, unit_size=500)
        assert stored_ids(tmp_path / "out") == rows.tolist()


def test_a_nanogpt_folder_and_a_pipe_are_read(tmp_path, cli):
    (folder := tmp_path / "owt").mkdir()
    for name, first in (("train.bin", 0), ("val.bin", 500), ("meta.pkl", 9)):
        np.arange(first, first + 50, dtype="<u2").tofile(folder / name)
    cli("tokens", folder, "-o", tmp_path / "a", "--seq-len", 8, "--dtype", "uint16")
    assert stored_stream(tmp_path / "a", "validation") == list(range(500, 550))
    cli(
        "tokens",
        "-",
        "-o",
        tmp_path / "b",
        "--seq-len",
        8,
        "--dtype",
        "uint16",
        stdin=(folder / "train.bin").read_bytes(),
    )
    assert stored_stream(tmp_path / "a") == stored_stream(tmp_path / "b") == list(range(50))


@pytest.mark.parametrize("unit_size", [300, None])
def test_validation_is_the_tail_of_the_stream_and_shares_no_token(tmp_path, unit_size):
    for number in range(2):
        np.save(tmp_path / f"part{number}.npy", np.arange(500 * number, 500 * number + 500, dtype="u2"))
    wdsgen.write_tokens(f"{tmp_path}/*.npy", tmp_path / "out", seq_len=16, val_fraction=0.25, unit_size=unit_size)
    assert stored_stream(tmp_path / "out") == list(range(750))
    assert stored_stream(tmp_path / "out", "validation") == list(range(750, 1000))


def test_the_stride_applies_to_train_only(tmp_path):
    wdsgen.write_tokens(np.arange(18), tmp_path, seq_len=4, stride=2, val_fraction=0.5)
    assert [ids[0] for ids in stored_ids(tmp_path)] == [0, 2, 4]
    assert [ids[0] for ids in stored_ids(tmp_path, "validation")] == [9, 13]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.arange(100, dtype="<u2"), {}, "has no header that tells its type. Give --dtype"),
        (np.arange(101, dtype="u1"), {"dtype": "uint16"}, "cut, or --dtype is wrong"),
        (np.arange(1000, 1100, dtype="<u4"), {"dtype": "uint16"}, "Give a wider --dtype"),
        (np.arange(1000, 1100, dtype="<i8"), {"dtype": "uint32"}, "Give a wider --dtype"),
        (np.arange(1000, 1100, dtype="<u2"), {"dtype": "uint32"}, "Give a narrower --dtype"),
        (np.array([1, 2, -100, 3], "<i4"), {"dtype": "int32"}, "a.bin, id 3: the id -100"),
        (np.arange(100, dtype="<u2"), {"dtype": "uint16", "vocab_size": 90}, "a.bin, id 91: the id 90"),
    ],
)
def test_ids_are_never_wrapped(tmp_path, data, options, message):
    data.tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=message):
        wdsgen.write_tokens(tmp_path / "a.bin", tmp_path / "out", seq_len=4, **options)


def test_floats_and_unmarked_documents_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds float64"):
        wdsgen.write_tokens(np.ones(9), tmp_path, seq_len=4)
    with pytest.raises(InputError, match="marks no documents"):
        wdsgen.write_docs(np.arange(9), tmp_path)
