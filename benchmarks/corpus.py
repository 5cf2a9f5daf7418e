"""The benchmarks' input: real text, its GPT-2 tokens, and the same data in wdskit's format. Each is built once."""

import functools
import itertools
import json
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import wdsgen
import wdsload
from wdsload.format.manifest import decode_manifest, fingerprint

GPT2, XLMR, TEACHER = "openai-community/gpt2", "FacebookAI/xlm-roberta-base", "distilbert/distilgpt2"
NUM_TOKENS, COPIES = 200_000_000, 7
SHARD_BYTES = 64 << 20
WORK = Path(os.environ.get("WDSKIT_BENCH_DIR") or Path(__file__).parent / ".work").resolve()


def built(build):
    """`build(path, *arguments)` runs only if its output is not there yet. The wrapper returns the path."""

    @functools.wraps(build)
    def path_of(*arguments):
        path = WORK / "-".join(map(str, (build.__name__, *arguments)))
        done = path.with_name(f".{path.name}.done")
        if not done.exists():
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            build(path, *arguments)
            done.touch()
        return path

    return path_of


@built
def text(path):
    """JSON Lines from WDSKIT_BENCH_TEXT, or else the source files of Python's standard library."""
    if own := os.environ.get("WDSKIT_BENCH_TEXT"):
        shutil.copyfile(own, path / "text.jsonl")
        return
    sources = sorted(
        file for file in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in file.parts
    )
    texts = (file.read_text("utf-8", "replace") for file in sources)
    (path / "text.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in texts if one.strip()))


def texts():
    with open(text() / "text.jsonl", "rb") as file:
        yield from (json.loads(line)["text"] for line in file)


@built
def documents(path):
    wdsgen.write_docs(text() / "text.jsonl", path, tokenizer=GPT2, max_length=2048)


@built
def many_documents(path):
    wdsgen.write_docs(document_ids() * COPIES, path, vocab_size=50257)


def document_ids():
    loader = wdsload.load(documents(), None, shuffle=False, layout="hf", tensors="numpy")
    return [sample["input_ids"].astype(np.uint16) for sample in loader]


@built
def token_file(path, dtype, num_tokens):
    """The text's tokens, repeated to `num_tokens`. As uint32 they are spread beyond 65,535."""
    ids = np.resize(np.concatenate(document_ids()), num_tokens).astype(dtype)
    np.save(path / "tokens.npy", ids * 3 if dtype == "uint32" else ids)


def tokens(dtype, num_tokens):
    return np.load(token_file(dtype, num_tokens) / "tokens.npy", mmap_mode="r")


def rows(seq_len, dtype, num_tokens):
    """[windows, seq_len + 1]"""
    return np.lib.stride_tricks.sliding_window_view(tokens(dtype, num_tokens), seq_len + 1)[::seq_len]


@built
def windows(path, seq_len, dtype, num_tokens, compression="zstd"):
    wdsgen.write_tokens(token_file(dtype, num_tokens) / "tokens.npy", path, seq_len=seq_len, compression=compression)


@built
def packed(path, pack):
    wdsgen.write_tokens(document_ids() * COPIES, path, seq_len=1024, pack=pack, vocab_size=50257)


@built
def languages(path, count):
    """The windows of `windows(1024, ...)`, dealt to so many languages."""
    records = ({"input_ids": ids, "language": f"l{at % count}"} for at, ids in enumerate(document_ids() * COPIES))
    wdsgen.write_tokens(records, path, seq_len=1024, language_field="language", vocab_size=50257)


@built
def faq_text(path):
    """Pages of five pairs: a paragraph's first words are the question, and the paragraph is the answer."""
    paragraphs = (" ".join(part.split()[:60]) for one in texts() for part in one.split("\n\n") if len(part.split()) > 8)
    pairs = ({"question": " ".join(part.split()[:8]), "answer": part} for part in paragraphs)
    with open(path / "pages.jsonl", "w") as file:
        for number in range(30_000):
            if page := list(itertools.islice(pairs, 5)):
                print(json.dumps({"id": number, "qa_pairs": page}), file=file)


@built
def faq(path):
    wdsgen.write_qa(faq_text() / "pages.jsonl", path, tokenizer=GPT2, max_length=128)


def pair_ids():
    for page in wdsload.load(faq(), None, shuffle=False, tensors="numpy"):
        sides = [
            [
                ids[mask == 1].astype(np.uint16)
                for ids, mask in zip(page[f"{side}_input_ids"], page[f"{side}_attention_mask"], strict=True)
            ]
            for side in ("question", "answer")
        ]
        yield from zip(*sides, strict=True)


@built
def teacher_input(path):
    picked = rows(1024, "uint16", NUM_TOKENS)[:20_000:1250, :1024]
    wdsgen.write_tokens(np.append(picked, 0), path, seq_len=1024, tokenizer=GPT2)


@built
def taught(path):
    """One full shard, as a large dataset has them, with the teacher's output for 16 windows over and over."""
    wdsgen.write_teacher(teacher_input(), path / "once", model=TEACHER)
    (batch,) = wdsload.load(path / "once", 16, shuffle=False, tensors="numpy")
    shutil.rmtree(path / "once")
    names = {"ids": "teacher_ids", "logprobs": "teacher_logprobs", "sums": "teacher_tails"}
    known = [{"loss": np.zeros(1024), **{name: batch[key][at] for name, key in names.items()}} for at in range(16)]
    with (
        tempfile.TemporaryDirectory() as windows,
        mock.patch("wdsgen.teacher.work.MIN_UNITS", 1),
        mock.patch(
            "wdsgen.teacher.work.TeacherWork._outputs", lambda _, some, __: [known[s.number % 16] for s in some]
        ),
    ):
        wdsgen.write_tokens(
            np.append(np.tile(batch["input_ids"].ravel(), 100), 0), windows, seq_len=1024, tokenizer=GPT2
        )
        wdsgen.write_teacher(windows, path, model=TEACHER)
    repeat_shards(path, 4)


@built
def repeated(path, seq_len, num_samples, count):
    wdsgen.write_tokens(tokens("uint16", NUM_TOKENS)[: num_samples * seq_len + 1], path, seq_len=seq_len)
    repeat_shards(path, count)


def repeat_shards(path, count):
    """Make a dataset `count` times as large, with links to its shards."""
    data = (path / "manifest.json").read_bytes()
    shards, document = decode_manifest(data, "").shards * count, json.loads(data)
    document["shards"] = [{**entry, "path": f"{at}.tar.zst"} for at, entry in enumerate(document["shards"] * count)]
    for shard, entry in zip(shards, document["shards"], strict=True):
        os.symlink(shard.path, path / entry["path"])
    (path / "manifest.json").write_text(json.dumps({**document, "fingerprint": fingerprint(shards)}))


def samples(kind, *shape):
    """For the peers. A sample is a tuple of arrays: a window, a document, or a question and its answer."""
    if kind == "windows":
        return ((np.array(row),) for row in rows(*shape))
    return ((ids,) for ids in document_ids() * COPIES) if kind == "documents" else pair_ids()
