"""Three stages for people's own WebDataset pipelines. `stream` is made of them."""

import contextlib
import functools
import io
import json
import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgpack
import numpy as np
import webdataset as wds

from wdsload.archives import archive_name, read_archive
from wdsload.collate.loose import collate_samples, count_rows
from wdsload.errors import DataError, OptionError
from wdsload.format import npy
from wdsload.options import Options
from wdsload.quantities import seconds
from wdsload.ranks import current_rank
from wdsload.storage import Access
from wdsload.storage.store import DEFAULT_TIMEOUT_S

Stage = Callable[[Iterable[Any]], Iterator[Any]]

_PICKLES = ("pyd", "pickle", "pkl", "pth", "pt")
_COLLATE_OPTIONS = (
    *("padding", "padding_side", "pad_to_multiple_of", "pad_id", "max_length"),
    *("layout", "tensors", "last_batch", "extra_keys"),
)


def tarfile_to_samples(
    handler: Callable[[Exception], bool] | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_S,
    storage_options: Mapping[str, Any] | None = None,
) -> Stage:
    """In place of the stock stage: it also reads `.tar.zst`, continues a dropped download, and notices a cut shard.

    As in stock webdataset, a `handler` that returns true skips the rest of a shard that fails.
    """
    access = Access(seconds("timeout", timeout), dict(storage_options or {}))
    stage: Stage = wds.filters.FilterFunction(_tarfile_to_samples, access, handler)
    return stage


def decode(*handlers: Any) -> Stage:
    """Decode arrays, msgpack, JSON, text and class numbers by suffix. Pickles, and all else, stay bytes.

    `handlers` are stock webdataset's, such as "pil", and are asked first.
    """
    stock = [wds.imagehandler(handler) if isinstance(handler, str) else handler for handler in handlers]
    stage: Stage = wds.map(functools.partial(_decode_sample, stock))
    return stage


def pad_collate(batch_size: int | None = None, *, eos_id: int | None = None, **options: Any) -> Stage:
    """Pad samples into the batches that `load` gives. Without `batch_size`, each item is a list of samples.

    It takes decoded samples of wdsgen's shards, or the single samples of `load`. `options` are `load`'s for padding,
    `layout`, `tensors` and `last_batch`. A row that `max_length` cuts keeps a closing `eos_id`.
    """
    if unknown := sorted(set(options) - set(_COLLATE_OPTIONS)):
        raise OptionError(f"pad_collate has no option {unknown[0]!r}. It takes {_COLLATE_OPTIONS}.")
    if batch_size is None and "last_batch" in options:
        raise OptionError("last_batch needs batch_size. Give pad_collate one.")
    checked = Options.checked({"batch_size": batch_size or 1, **options})
    stage: Stage = wds.filters.FilterFunction(_pad_collate, batch_size, checked, eos_id)
    return stage


def _tarfile_to_samples(
    shards: Iterable[Any], access: Access, handler: Callable[[Exception], bool] | None
) -> Iterator[dict[str, Any]]:
    for shard in shards:
        location = os.fspath(shard["url"] if isinstance(shard, Mapping) else shard)
        name = archive_name(location)
        try:
            with contextlib.closing(read_archive(location, access)) as samples:
                for sample, _ in samples:
                    sample["__url__"] = name
                    yield sample
        except Exception as error:
            if handler is None:
                raise
            if not handler(error):
                return


def _pad_collate(
    samples: Iterable[Any], batch_size: int | None, options: Options, eos_id: int | None
) -> Iterator[dict[str, Any]]:
    if batch_size is None:
        for group in samples:
            if not isinstance(group, list | tuple):
                raise OptionError("pad_collate got single samples. Give it a batch size: pad_collate(32).")
            yield collate_samples(group, slice(None), options, eos_id)
        return
    # A page of several pairs may straddle batches: `done` of the first sample's rows are handed out already.
    held, done, num_rows, regroups = list[Any](), 0, 0, False
    for sample in samples:
        held.append(sample)
        num_rows += (count := count_rows(sample))
        regroups |= count != 1
        while num_rows - done >= batch_size:
            yield collate_samples(held, slice(done, done + batch_size), options, eos_id)
            left = num_rows - done - batch_size
            held, done, num_rows = ([sample], count - left, count) if left else ([], 0, 0)
    if regroups and current_rank().world_size > 1:
        warnings.warn(
            "Pages hold unequal numbers of pairs, so after pad_collate the ranks take unequal steps and may hang."
            " Use load(batch_size=...), or an endless stream with a fixed number of steps.",
            stacklevel=1,
        )
    if held and options.last_batch != "drop":
        yield collate_samples(held, slice(done, None), options, eos_id)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "npy": npy.decode,
    "npz": lambda data: dict(np.load(io.BytesIO(data), allow_pickle=False)),
    **dict.fromkeys(("mp", "msgpack", "msg"), functools.partial(msgpack.unpackb, strict_map_key=False)),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), int),
}


def _decode_sample(handlers: list[Any], sample: dict[str, Any]) -> dict[str, Any]:
    decoded = dict(sample)
    for name, value in sample.items():
        suffix = name.rpartition(".")[2]
        if type(value) is not bytes or suffix in _PICKLES:
            continue
        try:
            result = next((found for handler in handlers if (found := handler("." + name, value)) is not None), None)
            decoded[name] = _DECODERS.get(suffix, bytes)(value) if result is None else result
        except (ValueError, EOFError, OSError, RecursionError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(
                f"{sample.get('__url__')}: {sample.get('__key__')}.{name} cannot be decoded: {error}."
                " Write the shard again, or leave the sample undecoded."
            ) from None
    return decoded
