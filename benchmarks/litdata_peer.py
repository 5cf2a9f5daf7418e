"""LitData, the fastest peer, apart from the others: the GPU benchmark needs it alone."""

import tempfile

import corpus
import litdata
import numpy as np
import torch
from corpus import SHARD_BYTES, built, samples
from litdata.streaming.cache import Cache
from litdata.streaming.item_loader import TokensLoader


def shifted(samples, plain=False):
    rows = np.stack(samples if plain else [sample[0] for sample in samples])
    return torch.from_numpy(rows[:, :-1].astype(np.int64)), torch.from_numpy(rows[:, 1:].astype(np.int64))


@built
def litdata_files(path, *data):
    if data[0] == "windows":
        rows = corpus.rows(*data[1:])
        per_chunk = SHARD_BYTES // rows[0].nbytes
        cache = Cache(str(path), chunk_size=per_chunk * rows.shape[1], item_loader=TokensLoader())
        items = (rows[start : start + per_chunk].reshape(-1) for start in range(0, len(rows), per_chunk))
    else:
        cache, items = Cache(str(path), chunk_bytes=SHARD_BYTES), samples(*data)
    for number, item in enumerate(items):
        cache[number] = item
    cache.done()
    cache.merge()


def read(data, batch_size, collate, num_workers=0, url=None, **options):
    with tempfile.TemporaryDirectory(dir=corpus.WORK) as cache:
        settings = {"cache_dir": cache, "max_pre_download": 8} if url else {}
        if data[0] == "windows":
            settings["item_loader"] = TokensLoader(block_size=data[1] + 1)
        dataset = litdata.StreamingDataset(url or str(litdata_files(*data)), shuffle=True, **settings)
        wrap = (lambda rows: collate(rows, plain=True)) if data[0] == "windows" else collate
        yield from litdata.StreamingDataLoader(
            dataset, batch_size=batch_size, collate_fn=wrap, num_workers=num_workers, **options
        )
