"""The paths that need a GPU, as a Markdown table. It needs torch with CUDA, Transformers and LitData.

The models have random weights, since only their speed counts. The data is that of run.py.
"""

import argparse
import itertools
import re
import tempfile
import time
from functools import partial

import corpus
import litdata_peer
import numpy as np
import torch
import transformers
from timing import OURS, Row, in_fork, line, measure, medians, print_header

import wdsgen
import wdsload

MAIN = ("windows", 1024, "uint16", corpus.NUM_TOKENS)
MODELS = {
    "GPT-2": transformers.GPT2Config(),
    "GPT-2 XL": transformers.GPT2Config(n_embd=1600, n_layer=48, n_head=25),
    "a 2-layer model": transformers.GPT2Config(n_embd=128, n_layer=2, n_head=2),
}


def windows():
    return corpus.windows(*MAIN[1:], "zstd")


def model_of(name):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.GPT2LMHeadModel(MODELS[name]).bfloat16()


def ours(batch_size, **options):
    for batch in wdsload.load(windows(), batch_size, **options):
        yield batch["input_ids"], batch["targets"]


def to_gpu(pairs):
    return (tuple(tensor.cuda(non_blocking=True) for tensor in pair) for pair in pairs)


def feeders(batch_size):
    """Each way to get inputs and targets onto the GPU."""

    def pinned():
        loader = torch.utils.data.DataLoader(wdsload.load(windows(), batch_size), batch_size=None, pin_memory=True)
        return ((batch["input_ids"], batch["targets"]) for batch in loader)

    def theirs(num_workers):
        return to_gpu(litdata_peer.read(MAIN, batch_size, litdata_peer.shifted, num_workers, pin_memory=True))

    return {
        OURS: partial(ours, batch_size, device="cuda"),
        "(no device, then .cuda())": lambda: to_gpu(ours(batch_size)),
        "(no device, DataLoader with pin_memory)": lambda: to_gpu(pinned()),
        **{f"LitData, pin_memory, {count} workers": partial(theirs, count) for count in (0, 4)},
    }


def arrived(feed):
    torch.cuda.init()
    for inputs, _ in feed():
        yield inputs.numel() / 1e6
    torch.cuda.synchronize()


def feeding_rows():
    for batch_size in (32, 512):
        contenders = {name: partial(arrived, feed) for name, feed in feeders(batch_size).items()}
        prepare = [windows, partial(litdata_peer.litdata_files, *MAIN)]
        yield Row(f"to the GPU, {batch_size} x 1024", "M tokens/s", contenders, prepare)


def training(name, batch_size, feed, seconds=3):
    """The time of a step, against one on a batch that is there already, and the share spent waiting for batches.

    Each step reads its loss, so that the GPU idles during any wait.
    """
    model = model_of(name)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def run(batches, seconds):
        started, count, waiting = time.perf_counter(), 0, 0
        while (asked := time.perf_counter()) < started + seconds:
            inputs, targets = next(batches)
            count, waiting = count + 1, waiting + time.perf_counter() - asked
            loss = torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        return np.array([asked - started, waiting]) / count

    batches = feed()
    resident = itertools.repeat(next(batches))
    run(resident, 0.1), run(batches, 0.5)
    alone, fed = np.mean([[run(each, seconds / 6) for each in (resident, batches)] for _ in range(3)], axis=0)
    return f"step of {1e3 * alone[0]:.1f} ms {fed[0] / alone[0] - 1:+.1%}, waiting {fed[1] / fed[0]:.2%}"


def training_lines():
    for name, batch_size in (("GPT-2", 32), ("a 2-layer model", 4)):
        for feeder, feed in feeders(batch_size).items():
            yield f"training {name}, {batch_size} x 1024: {feeder}", partial(training, name, batch_size, feed)


@corpus.built
def teacher_data(path, kind, num_tokens):
    ids = corpus.tokens(*MAIN[2:])[:num_tokens]
    if kind == "windows":
        wdsgen.write_tokens(ids, path, seq_len=1024, vocab_size=50257)
    else:
        edges = np.random.default_rng(0).integers(20, 300, num_tokens // 160).cumsum()
        wdsgen.write_docs(np.split(ids, edges[edges < num_tokens - 1])[:-1], path, vocab_size=50257)


def teaching(name, data, **form):
    model = model_of(name).eval()
    model.name_or_path = ""

    @torch.inference_mode()
    def bare():
        for batch in wdsload.load(data, 8, device="cuda", group_by_length="documents" in data.name):
            model(batch["input_ids"], use_cache=False).logits.topk(64).values.cpu()

    def written():
        with tempfile.TemporaryDirectory(dir=corpus.WORK) as out:
            return wdsgen.write_teacher(data, out, model=model, **form).manifest

    def seconds(function):
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    bare()  # Attention is planned once for each shape.
    count = sum(shard.num_tokens for shard in written().shards) / 1e3
    own, alone = seconds(written), seconds(bare)
    return f"{count / own:.0f} k positions/s; forward and top-k alone {count / alone:.0f}"


def teaching_lines():
    for name, kind, num_tokens, form in (
        ("GPT-2", "windows", 2_000_000, {}),
        ("GPT-2", "windows", 1_000_000, {"draws": 64}),
        ("GPT-2", "documents", 500_000, {}),
        ("GPT-2 XL", "windows", 300_000, {}),
    ):
        label = f"teacher {name}, {kind}" + "".join(f", {key}" for key in form)
        yield label, lambda n=name, k=kind, t=num_tokens, f=form: teaching(n, teacher_data(k, t), **f)


def main(only, rounds):
    wanted = re.compile(only).search
    print_header()
    for row in filter(lambda row: wanted(row.name), feeding_rows()):
        print(line(row, medians(measure(row, rounds))), flush=True)
    print("\n| measure | result |\n|---|---|")
    for name, function in itertools.chain(training_lines(), teaching_lines()):
        if wanted(name):
            print(f"| {name} | {in_fork(function)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the names of the rows to run")
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
