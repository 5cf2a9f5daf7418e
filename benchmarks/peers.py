"""The same data in each peer's format, and each peer's fastest way that we know to read it, shuffled and uncompressed.

A reader hands lists of samples to a collator.
"""

import gzip
import itertools
import sys
from unittest import mock

import corpus
import datasets
import grain
import litdata_peer
import numpy as np
import torch
import webdataset as wds
from array_record.python.array_record_module import ArrayRecordWriter
from corpus import SHARD_BYTES, built, samples
from megatron import energon
from megatron.energon.flavors import BaseWebdatasetFactory

import wdsload

# MosaicML Streaming imports these for its image datasets and cloud copies, which are not used here.
sys.modules.update({f"streaming.{name}": mock.MagicMock() for name in ("vision", "multimodal", "text")})
import streaming  # noqa: E402

datasets.disable_progress_bars()
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def dtype_of(data):
    return data[2] if data[0] == "windows" else "uint16"


def batched(items, size):
    items = iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def through_torch(dataset, batch_size, collate, num_workers):
    return torch.utils.data.DataLoader(dataset, batch_size=batch_size, collate_fn=collate, num_workers=num_workers)


@built
def webdataset_files(path, *data):
    with wds.ShardWriter(f"{path}/%06d.tar", maxsize=SHARD_BYTES, verbose=0) as writer:
        for number, sample in enumerate(samples(*data)):
            writer.write({"__key__": str(number), **{f"{at}.bin": ids.tobytes() for at, ids in enumerate(sample)}})


def read_webdataset(data, batch_size, collate, num_workers=0, url=None):
    folder, dtype = webdataset_files(*data), dtype_of(data)
    urls = [f"{url or folder}/{file.name}" for file in sorted(folder.glob("*.tar"))]
    names = ["0.bin", "1.bin"][: 1 + (data[0] == "qa")]
    pipeline = wds.WebDataset(urls, shardshuffle=100).shuffle(1000).to_tuple(*names)
    pipeline = pipeline.batched(
        batch_size, lambda some: collate([[np.frombuffer(b, dtype) for b in one] for one in some])
    )
    return through_torch(pipeline, None, None, num_workers) if num_workers else pipeline


@built
def webdataset_npy_files(path, *data):
    with wds.ShardWriter(f"{path}/%06d.tar", maxsize=SHARD_BYTES, verbose=0) as writer:
        for number, (ids,) in enumerate(samples(*data)):
            writer.write({"__key__": str(number), "tokens.npy": ids})


def read_webdataset_npy(data, batch_size, collate, url=None):
    """As its documentation shows, with its own decoder."""
    folder = webdataset_npy_files(*data)
    urls = [f"{url or folder}/{file.name}" for file in sorted(folder.glob("*.tar"))]
    return (
        wds.WebDataset(urls, shardshuffle=100)
        .shuffle(1000)
        .decode()
        .to_tuple("tokens.npy")
        .batched(batch_size, collate)
    )


@built
def mosaic_files(path, *data):
    columns = dict.fromkeys("ab"[: 1 + (data[0] == "qa")], "bytes")
    with streaming.MDSWriter(out=str(path), columns=columns, size_limit=SHARD_BYTES) as writer:
        for sample in samples(*data):
            writer.write({name: ids.tobytes() for name, ids in zip(columns, sample, strict=True)})


def read_mosaic(data, batch_size, collate):
    streaming.base.util.clean_stale_shared_memory()
    dataset = streaming.StreamingDataset(local=str(mosaic_files(*data)), shuffle=True, batch_size=batch_size)

    def decode(some):
        return collate([[np.frombuffer(value, dtype_of(data)) for value in one.values()] for one in some])

    return through_torch(dataset, batch_size, decode, 0)


@built
def grain_files(path, *data):
    writer = ArrayRecordWriter(f"{path}/data", "group_size:1,uncompressed")
    for (ids,) in samples(*data):
        writer.write(ids.tobytes())
    writer.close()


def read_grain(data, batch_size, collate):
    source, dtype = grain.sources.ArrayRecordDataSource(f"{grain_files(*data)}/data"), dtype_of(data)
    dataset = grain.MapDataset.source(source).shuffle(seed=0)
    dataset = dataset.batch(batch_size, batch_fn=lambda some: collate([(np.frombuffer(one, dtype),) for one in some]))
    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


@built
def datasets_files(path, *data):
    import pyarrow

    columns = zip(*samples(*data), strict=True)
    table = pyarrow.table({name: pyarrow.array(list(column)) for name, column in zip("ab", columns, strict=False)})
    datasets.Dataset(table).save_to_disk(path)


def _arrow_samples(table):
    columns = [column.combine_chunks() for column in table.columns]
    return list(zip(*(np.split(c.values.to_numpy(), c.offsets.to_numpy()[1:-1]) for c in columns), strict=True))


def read_datasets(data, batch_size, collate, url=None):
    folder = datasets_files(*data)
    if url:
        files = [f"{url}/{file.name}" for file in sorted(folder.glob("*.arrow"))]
        dataset = datasets.load_dataset("arrow", data_files=files, split="train", streaming=True).with_format("arrow")
        dataset = dataset.shuffle(0, buffer_size=1000)
    else:
        dataset = datasets.load_from_disk(folder).shuffle(0, keep_in_memory=True).with_format("arrow")
    return (collate(_arrow_samples(table)) for table in dataset.iter(batch_size))


def read_datasets_grouped(data, batch_size, collate):
    import pyarrow.compute
    from transformers.trainer_pt_utils import LengthGroupedSampler

    dataset = datasets.load_from_disk(datasets_files(*data)).with_format("arrow")
    sampler = LengthGroupedSampler(batch_size, lengths=pyarrow.compute.list_value_length(dataset.data["a"]).to_pylist())
    return (collate(_arrow_samples(dataset[numbers])) for numbers in batched(sampler, batch_size))


@built
def energon_files(path, *data):
    names = [file.name for file in sorted(webdataset_files(*data).glob("*.tar"))]
    for name in names:
        (path / name).hardlink_to(webdataset_files(*data) / name)
    BaseWebdatasetFactory.prepare_dataset(path, names, split_parts_ratio=[("train", 1.0)], workers=1)
    (path / ".nv-meta/dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset\n")


def read_energon(data, batch_size, collate):
    @energon.stateless
    def cook(sample):
        return energon.TextSample(
            **energon.basic_sample_keys(sample), text=np.frombuffer(sample["0.bin"], dtype_of(data))
        )

    class Encoder(energon.TaskEncoder):
        cookers, decoder = (energon.Cooker(cook),), None

        @energon.stateless
        def batch(self, some):
            return {"count": collate([(one.text,) for one in some])}

    settings = {"shuffle_buffer_size": 1000, "max_samples_per_sequence": None, "task_encoder": Encoder()}
    workers = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)
    dataset = energon.get_train_dataset(energon_files(*data), batch_size=batch_size, worker_config=workers, **settings)
    return (batch["count"] for batch in energon.get_loader(dataset))


@built
def webdataset_teacher_files(path):
    batch = wdsload.load(corpus.taught(), 16, shuffle=False, tensors="numpy").batch_at(0)
    members = {"input_ids": np.uint16, "teacher_ids": np.uint16, "teacher_logprobs": np.float16}
    with wds.TarWriter(f"{path}/0.tar") as writer:
        for row in range(16):
            writer.write(
                {"__key__": str(row), **{f"{k}.bin": batch[k][row].astype(t).tobytes() for k, t in members.items()}}
            )
    (path / "0.tar.gz").write_bytes(gzip.compress((path / "0.tar").read_bytes(), 6))


def read_webdataset_teacher(batch_size):
    def collate(some):
        types = [(np.uint16, np.int64), (np.uint16, np.int64), (np.float16, np.float32)]
        columns = zip(zip(*some, strict=True), types, strict=True)
        return tuple(torch.from_numpy(np.frombuffer(b"".join(column), a).astype(b)) for column, (a, b) in columns)

    pipeline = wds.WebDataset([f"{webdataset_teacher_files()}/0.tar.gz"] * 100, shardshuffle=100).shuffle(100)
    return (
        len(b[0])
        for b in pipeline.to_tuple("input_ids.bin", "teacher_ids.bin", "teacher_logprobs.bin").batched(
            batch_size, collate
        )
    )


READERS = {
    "LitData": (litdata_peer.litdata_files, litdata_peer.read),
    "webdataset": (webdataset_files, read_webdataset),
    "webdataset, npy": (webdataset_npy_files, read_webdataset_npy),
    "Mosaic": (mosaic_files, read_mosaic),
    "Grain": (grain_files, read_grain),
    "datasets": (datasets_files, read_datasets),
    "Energon": (energon_files, read_energon),
}
