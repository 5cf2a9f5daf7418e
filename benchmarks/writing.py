"""The rows that time the commands. Each contender is a whole process, start-up included, by default on all cores."""

import compileall
import itertools
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import corpus
import peers
from corpus import GPT2, NUM_TOKENS, TEACHER, XLMR, built
from reading import MAIN
from timing import OURS, Row

OUT = corpus.WORK / "out"
CORES = len(os.sched_getaffinity(0))


@built
def text_parts(path, megabytes, count=CORES):
    """The text, repeated or cut to this size. By default each core has a file, since datatrove splits work by file."""
    with open(corpus.text() / "text.jsonl", "rb") as file:
        lines = itertools.cycle(file)
        for part in range(count):
            with open(path / f"{part}.jsonl", "wb") as out:
                while out.tell() < megabytes * 1e6 / count:
                    out.write(next(lines))


def bytecode():
    """As pip does for the peers. Under PYTHONDONTWRITEBYTECODE, a checkout would be compiled in every run."""
    for package in (corpus.wdsgen, corpus.wdsload):
        compileall.compile_dir(package.__path__[0], quiet=1)


def cached_teacher():
    """Or the first contender would read the libraries and the weights from disk for the second."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(TEACHER)
    return sum(weight.sum().item() for weight in model.parameters())


def on_one_core(contender):
    def run():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return contender()

    return run


def process(amount, *arguments):
    def run():
        command = [str(each() if callable(each) else each) for each in arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        yield amount() if callable(amount) else amount

    return run


def wdsgen(amount, *arguments):
    return process(amount, sys.executable, "-m", "wdsgen", "--quiet", *arguments)


def peer(amount, name, *arguments):
    return process(amount, sys.executable, Path(__file__).with_name("peer_writers.py"), name, OUT, *arguments)


def command_row(name, unit, contenders, *prepare, rounds=None):
    return Row(
        name,
        unit,
        contenders,
        [bytecode, *prepare],
        partial(shutil.rmtree, OUT, ignore_errors=True),
        rounds=rounds,
        warm_up=False,
    )


def megabytes_in(path):
    return lambda: sum(file.stat().st_size for file in path().iterdir()) / 1e6


def command_rows():
    ids, windows = partial(corpus.token_file, "uint16", NUM_TOKENS), ("-o", OUT, "--seq-len", 1024)
    contenders = {
        OURS: wdsgen(NUM_TOKENS / 1e6, "tokens", ids, *windows),
        "webdataset": peer(NUM_TOKENS / 1e6, "shard_writer", ids),
    }
    yield command_row("tokens, from a token file", "M tokens/s", contenders, ids)

    large, small = partial(text_parts, 200), partial(text_parts, 24)
    ours = wdsgen(200, "tokens", large, *windows, "--tokenizer", GPT2)
    others = {name: peer(200, name, large, GPT2) for name in ("datatrove", "datasets")}
    contenders = {OURS: ours, **others, "(bare fastokens)": peer(200, "bare_fastokens", large, GPT2)}
    yield command_row("tokens, GPT-2", "MB/s", contenders, large, rounds=1)
    for megabytes, count in ((200, 2), (1000, 1), (1000, 8)):
        text = partial(text_parts, megabytes, count)
        ours = wdsgen(megabytes, "tokens", text, *windows, "--tokenizer", GPT2)
        name = f"all cores, {count} x {megabytes // count} MB, GPT-2"
        yield command_row(name, "MB/s", {OURS: ours, "(one core)": on_one_core(ours)}, text)
    contenders = {
        OURS: wdsgen(24, "tokens", small, *windows, "--tokenizer", XLMR),
        "(bare tokenizers)": peer(24, "bare_tokenizers", small, XLMR),
    }
    yield command_row("tokens, XLM-R", "MB/s", contenders, small)
    contenders = {
        OURS: wdsgen(24, "docs", small, "-o", OUT, "--tokenizer", GPT2),
        "datasets": peer(24, "datasets", small, GPT2),
    }
    yield command_row("docs, GPT-2", "MB/s", contenders, small, rounds=1)
    size, pages = megabytes_in(corpus.faq_text), corpus.faq_text
    contenders = {
        OURS: wdsgen(size, "qa", pages, "-o", OUT, "--tokenizer", GPT2),
        "datasets": peer(size, "datasets_qa", pages, GPT2),
    }
    yield command_row("qa, GPT-2", "MB/s", contenders, pages, rounds=1)
    contenders = {
        OURS: wdsgen(16.384, "teacher", corpus.teacher_input, "-o", OUT, "--model", TEACHER),
        "(forward and top-k)": peer(16.384, "forward_and_top_k", corpus.teacher_input, TEACHER),
    }
    yield command_row(
        "teacher, distilgpt2", "k positions/s", contenders, corpus.teacher_input, cached_teacher, rounds=1
    )

    tars, dataset = partial(peers.webdataset_files, *MAIN), partial(corpus.windows, *MAIN[1:], "zstd")
    contenders = {
        OURS: wdsgen(megabytes_in(tars), "index", tars, "-o", OUT),
        "Energon": peer(megabytes_in(tars), "energon_prepare", tars),
    }
    yield command_row("index", "MB/s", contenders, tars, rounds=1)
    size = megabytes_in(dataset)
    contenders = {OURS: wdsgen(size, "verify", dataset), "(zstd -t)": peer(size, "zstd_test", dataset)}
    yield command_row("verify", "MB/s", contenders, dataset)
    for name, arguments in (("merge", ("-o", OUT)), ("info", ()), ("cat", ("-n", 100)), ("report", ("-o", os.devnull))):
        yield command_row(name, "runs/s", {OURS: wdsgen(1, name, dataset, *arguments)}, dataset)
