"""Batches of windows and of documents."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsload.arrays import Array
from wdsload.collate.padding import Padding, cut_ids
from wdsload.collate.rows import PART, SOURCE_ID, Batch, Rows, Tally, row_keys, with_fillers
from wdsload.collate.teacher import teacher_keys
from wdsload.format.manifest import Content
from wdsload.format.tokenizer import IGNORE_INDEX
from wdsload.format.tokens import Row
from wdsload.options import Options


class TokenCollator:
    """Gives ids in their stored type where it can. The step to tensors widens them."""

    def __init__(self, content: Content, options: Options, window_widths: Sequence[int] = ()) -> None:
        """`window_widths` holds each source's width of `input_ids`. Documents have none."""
        self._content, self._options = content, options
        self._padding = Padding.from_options(options, content.pad_id)
        self._dtype = np.dtype(content.dtype).newbyteorder("<")
        self._shift = options.layout == "shifted"
        self._widths = np.array(window_widths)
        self._one_width = window_widths[0] if len(set(window_widths)) == 1 else None
        self._narrow = options.device is not None
        self._target_dtype = np.int32 if self._narrow and self._dtype.itemsize == 2 else np.int64
        self._row_keys = frozenset([*options.extra_keys, *(("sample_mask", "source_id") if self._shift else ())])
        self._separates = options.separates_documents
        self._has_mask = not self._separates if not self._shift else not window_widths
        self._least_rows = options.batch_size if options.last_batch == "pad" else 1

    def __call__(self, rows: Rows) -> tuple[Batch, Tally]:
        samples, facts = rows
        rows_cut = tokens_cut = 0
        if self._options.seq_len:
            samples = list(map(self._piece, samples, facts[PART].tolist()))
        elif self._options.max_length:
            samples, rows_cut, tokens_cut = self._cut(samples)
        ids, starts, targets, taught = zip(*samples, strict=True) if samples else ((), (), (), ())
        num_rows = max(len(samples), self._least_rows or 1)
        width = self._one_width
        if width is None and len(self._widths):
            width = int(self._widths[facts[SOURCE_ID]].max(initial=self._widths.min()))

        sizes = list(map(len, ids))
        lengths: Array | int
        if width and sizes.count((width + 1) * self._dtype.itemsize) == num_rows:
            # Full windows: no padding, and inputs and targets are two views of one matrix.
            tokens = np.frombuffer(b"".join(ids), self._dtype).reshape(num_rows, width + 1)
            inputs, labels, mask, lengths = (
                tokens[:, :-1],
                tokens[:, 1:] if self._shift else tokens[:, :-1],
                None,
                width,
            )
        else:
            lengths = with_fillers(np.array(sizes, np.int64) // self._dtype.itemsize - self._shift, num_rows, 0)
            lengths = lengths.clip(0, width)
            width = width or self._padding.width(int(lengths.max()))
            mask = self._padding.mask(lengths, width)
            inputs = labels = self._padding.stack_ids(self._inputs(ids, self._dtype.itemsize, width), self._dtype, mask)
            if self._shift:
                labels = self._padding.stack(self._labels(ids, self._dtype.itemsize, width), self._dtype, mask.shape)

        shape = (num_rows, width)
        batch: Batch = {"input_ids": inputs}
        if self._has_mask:
            batch["attention_mask"] = np.ones(shape, bool) if mask is None else mask
        ignored, untrained = None if mask is None else ~mask, 0
        if any(targets):
            flags = [row or b"\x01" * (size // self._dtype.itemsize) for row, size in zip(targets, sizes, strict=True)]
            ignored = ~self._padding.stack(self._labels(flags, 1, width), bool, shape)
            untrained = int(ignored[: len(samples), not self._shift :].all(axis=1).sum())
        if self._padding.left and not self._shift and mask is not None and ignored is not None:
            ignored[:, 1:] |= ~mask[:, :-1]  # The model would learn a row's first token from padding.
        labels = labels if ignored is None and not self._separates else labels.astype(self._target_dtype, order="C")
        if ignored is not None:
            np.copyto(labels, IGNORE_INDEX, where=ignored)
        batch["targets" if self._shift else "labels"] = labels
        if self._separates:
            batch.update(self._separate(starts, mask, labels))
        if self._content.teacher:
            batch.update(teacher_keys(taught, lengths, shape, self._content.teacher, self._padding.left, self._narrow))
        batch.update(row_keys(facts, num_rows, self._row_keys))
        real = lengths if isinstance(lengths, int) else lengths[: len(samples)]
        return batch, Tally(facts[SOURCE_ID], real, width, num_rows - len(samples), rows_cut, tokens_cut, untrained)

    def _inputs(self, rows: Sequence[Any], item_bytes: int, width: int) -> list[bytes]:
        """The part of each row, of ids or flags, that lines up with `input_ids`."""
        return [row[: -item_bytes if self._shift else width * item_bytes][: width * item_bytes] for row in rows]

    def _labels(self, rows: Sequence[Any], item_bytes: int, width: int) -> list[bytes]:
        start = item_bytes * self._shift
        return [row[start : start + width * item_bytes] for row in rows]

    def _separate(self, starts: Sequence[Any], mask: Array | None, labels: Array) -> Batch:
        """The keys that keep attention inside a document. No target in `labels` is left to cross into another."""
        num_rows, width = labels.shape
        opens = np.zeros((num_rows, width), bool)
        if any(starts) and mask is None:
            flags = np.frombuffer(b"".join(starts), bool).reshape(num_rows, width + 1)
            opens[:], crossings = flags[:, :-1], flags[:, 1:]
        elif any(starts):
            opens[:] = self._padding.stack(self._inputs(starts, 1, width), bool, labels.shape)
            crossings = self._padding.stack(self._labels(starts, 1, width), bool, labels.shape)
        opens[:, 0] = True
        if mask is not None:
            opens[:, 1:] |= mask[:, 1:] != mask[:, :-1]  # Padding is a sequence of its own.
        edges = np.append(np.flatnonzero(opens), opens.size)
        if not self._shift:
            labels.reshape(-1)[edges[:-1]] = IGNORE_INDEX
        elif any(starts):
            labels.reshape(-1)[np.flatnonzero(crossings)] = IGNORE_INDEX

        lengths = (edges[1:] - edges[:-1]).tolist()
        ramp, keys = _ramp(width), {}
        if "position_ids" in self._options.extra_keys or not self._shift:
            joined = b"".join([ramp[:length] for length in lengths])
            keys["position_ids"] = np.frombuffer(joined, ramp.format).reshape(labels.shape)
        bounds = edges.astype(np.int32)
        if not self._shift:
            longest = max(lengths)
            names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache")
            return {**keys, **dict(zip(names, (bounds, bounds.copy(), longest, longest, False), strict=True))}
        return {**keys, "cu_seq_lens": bounds} if "cu_seq_lens" in self._options.extra_keys else keys

    def _piece(self, row: Row, part: int) -> Row:
        seq_len = self._options.seq_len or 0
        if self._options.random_offset:
            start = part % max(1, len(row[0]) // self._dtype.itemsize - seq_len)
        else:
            start = part * seq_len
        return self._crop(row, start, start + seq_len + 1)

    def _cut(self, samples: list[Row]) -> tuple[list[Row], int, int]:
        item_bytes, length = self._dtype.itemsize, (self._options.max_length or 0) + self._shift
        kept, rows_cut, tokens_cut = [], 0, 0
        for row in samples:
            if (excess := len(row[0]) // item_bytes - length) > 0:
                rows_cut, tokens_cut = rows_cut + 1, tokens_cut + excess
                ids = cut_ids(row[0], length, item_bytes, self._content.closing_ids)
                kept.append((ids, *self._crop(row, 0, length)[1:]))
            else:
                kept.append(row)
        return kept, rows_cut, tokens_cut

    def _crop(self, row: Row, start: int, stop: int) -> Row:
        ids, starts, targets, taught = row
        return (
            ids[start * self._dtype.itemsize : stop * self._dtype.itemsize],
            starts and starts[start:stop],
            targets and targets[start:stop],
            taught and {name: values[start : stop - 1] for name, values in taught.items()},
        )


@functools.lru_cache(maxsize=16)
def _ramp(width: int) -> memoryview:
    return np.arange(width, dtype=np.uint16 if width <= 1 << 16 else np.int32).data
