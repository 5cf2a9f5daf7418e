"""A small model trained for one pass over text that is sorted by topic, in three orders. It draws their losses."""

import argparse
import json
import random

import corpus
import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
import webdataset as wds
from corpus import built

import wdsgen
import wdsload

SEQ_LEN, BATCH_SIZE, TRAINED_POSITIONS, CHECKS = 256, 128, 8, 10


@built
def by_topic(path):
    """The text's bytes in their own order, which keeps each topic together."""
    options = {"tokenizer": "bytes", "val_fraction": 0.02, "compression": "none", "shard_size": "64MB"}
    wdsgen.write_tokens(corpus.text() / "text.jsonl", path, seq_len=SEQ_LEN, **options)


def windows(split, **options):
    loader = wdsload.load(by_topic(), 4096, split=split, tensors="numpy", extra_keys=["sample_id"], **options)
    return [
        np.concatenate(column)
        for column in zip(*((b["input_ids"].astype(np.int16), b["sample_id"]) for b in loader), strict=True)
    ]


def stock_order(seed):
    """Stock webdataset's shard shuffle and its usual buffer of 1,000, over the same shards."""
    counts, generator = shard_counts(), random.Random(seed)
    shards = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    generator.shuffle(shards)
    return np.array(list(wds.shuffle(1000, rng=generator)(iter(np.concatenate(shards)))))


def shard_counts():
    shards = json.loads((by_topic() / "manifest.json").read_text())["shards"]
    return [shard["num_samples"] for shard in shards if shard["split"] == "train"]


def loss_of(model, rows):
    """Each of a few bytes of every window, from the four before it."""
    grams = torch.from_numpy(rows.astype(np.int64)).unfold(1, 5, SEQ_LEN // TRAINED_POSITIONS).reshape(-1, 5)
    return F.cross_entropy(model(grams[:, :4]), grams[:, 4])


def curve(rows, validation, seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Embedding(257, 16), torch.nn.Flatten(), torch.nn.Linear(64, 64), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 257))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for part in np.array_split(rows, CHECKS):
        for start in range(0, len(part) - BATCH_SIZE + 1, BATCH_SIZE):
            optimizer.zero_grad()
            loss_of(model, part[start : start + BATCH_SIZE]).backward()
            optimizer.step()
        with torch.no_grad():
            yield loss_of(model, validation).item()


def main(seeds, plot):
    (rows, _), (validation, _) = windows("train", shuffle=False), windows("validation")
    orders = {
        "full shuffle": lambda seed: np.random.default_rng(seed).permutation(len(rows)),
        "wdskit": lambda seed: windows("train", seed=seed)[1],
        "webdataset, buffer of 1,000": stock_order,
    }
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    print("| order | final validation loss | over seeds |\n|---|---|---|")
    for name, order in orders.items():
        curves = np.array([list(curve(rows[order(seed)], validation, seed)) for seed in range(seeds)])
        progress = np.arange(1, CHECKS + 1) / CHECKS
        axes.plot(progress, curves.mean(axis=0), label=name)
        axes.fill_between(progress, curves.min(axis=0), curves.max(axis=0), alpha=0.2)
        print(
            f"| {name} | {curves[:, -1].mean():.3f} | {curves[:, -1].min():.3f} to {curves[:, -1].max():.3f} |",
            flush=True,
        )
    axes.set(xlabel="part of one pass", ylabel="validation loss", title="Input sorted by topic")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", default="shuffle.png")
    main(**vars(parser.parse_args()))
