"""Batches of windows and of documents."""

import functools
from collections.abc import Sequence

import numpy as np

from wdsload.arrays import Array
from wdsload.collate.padding import Padding
from wdsload.collate.rows import PART, SOURCE_ID, Batch, Rows, Tally, row_keys, with_fillers
from wdsload.collate.spans import ListSpans, Spans
from wdsload.collate.teacher import teacher_keys
from wdsload.format.manifest import Content
from wdsload.format.tokenizer import IGNORE_INDEX
from wdsload.format.tokens import STARTS_AT, TARGETS_AT
from wdsload.options import Options


class TokenCollator:
    """Cuts a [rows, width + 1] matrix of tokens. Inputs are its first columns, and targets its last."""

    def __init__(
        self, content: Content, options: Options, window_widths: Sequence[int] = (), has_targets: bool = True
    ) -> None:
        """`window_widths` holds each source's width of `input_ids`. Documents have none."""
        self._content, self._options, self._has_targets = content, options, has_targets
        self._padding = Padding.from_options(options, content.pad_id)
        self._item_bytes = np.dtype(content.dtype).itemsize
        self._shift = options.layout == "shifted"
        self._widths = np.array(window_widths)
        self._one_width = window_widths[0] if len(set(window_widths)) == 1 else None
        # What goes to a device stays narrow until it is there.
        self._narrow = options.device is not None
        self._signed = np.int32 if self._narrow and self._item_bytes == 2 else np.int64
        self._row_keys = frozenset([*options.extra_keys, *(("sample_mask", "source_id") if self._shift else ())])
        self._separates = options.separates_documents
        self._has_mask = not window_widths if self._shift else not self._separates
        self._least_rows = (options.batch_size or 1) if options.last_batch == "pad" else 1

    def __call__(self, rows: Rows) -> tuple[Batch, Tally]:
        samples, facts = rows
        spans = samples if isinstance(samples, Spans) else ListSpans(samples, self._item_bytes)
        count, num_rows = facts.shape[1], max(facts.shape[1], self._least_rows)
        first, num_tokens = self._crop(spans.lengths, facts[PART])
        width = self._width(num_tokens, facts[SOURCE_ID])

        is_full = count == num_rows and num_tokens.min() >= width + self._shift
        lengths = width if is_full else with_fillers(np.minimum(num_tokens - self._shift, width), num_rows, 0)
        start = first
        if self._padding.left and not isinstance(lengths, int):
            start = lengths[:count] - width + (0 if first is None else first)
        tokens = _with_filler_rows(spans.ids(start, width + 1), num_rows)
        rows_cut, tokens_cut = self._close_cut_rows(tokens, spans, num_tokens)

        inputs, labels = tokens[:, :-1], tokens[:, 1:] if self._shift else tokens[:, :-1]
        has_targets, untrained = self._has_targets and spans.has(TARGETS_AT).any(), 0
        if not is_full or has_targets or self._separates:
            labels = labels.astype(self._signed, order="C")
        if not isinstance(lengths, int):
            inputs = inputs.astype(self._signed, order="C")
            self._padding.fill(inputs, lengths, self._padding.pad_id)
            # After padding on the left, the model would learn a row's first token from it.
            is_first_lost = self._padding.left and not self._shift and (lengths > 0) & (lengths < width)
            self._padding.fill(labels, lengths - is_first_lost, IGNORE_INDEX)
        if has_targets:
            flags = _with_filler_rows(spans.flags(TARGETS_AT, start, width + 1, default=True), num_rows)
            np.copyto(labels, IGNORE_INDEX, where=~(flags[:, 1:] if self._shift else flags[:, :-1]))
            untrained = int((labels[:count, not self._shift :] == IGNORE_INDEX).all(axis=1).sum())

        batch: Batch = {"input_ids": inputs}
        if self._has_mask:
            batch["attention_mask"] = self._padding.mask(np.broadcast_to(lengths, num_rows), width)
        batch["targets" if self._shift else "labels"] = labels
        if self._separates:
            starts = _with_filler_rows(spans.flags(STARTS_AT, start, width + 1, default=False), num_rows)
            batch.update(self._separate(starts, lengths, labels))
        if info := self._content.teacher:
            zeros = np.zeros(count, np.int64)
            firsts, columns = zeros if first is None else first, zeros + (0 if start is None else -start)
            counts = np.minimum(num_tokens - 1, width)
            batch.update(
                teacher_keys(spans.taught, firsts, counts, columns + firsts, labels.shape, info, narrow=self._narrow)
            )
        batch.update(row_keys(facts, num_rows, self._row_keys))
        real = lengths if isinstance(lengths, int) else lengths[:count]
        return batch, Tally(facts[SOURCE_ID], real, width, num_rows - count, rows_cut, tokens_cut, untrained)

    def _crop(self, stored: Array, parts: Array) -> tuple[Array | None, Array]:
        """The first token that each row takes of its sample, and how many."""
        options = self._options
        if options.seq_len:
            first = (
                parts % np.maximum(1, stored - options.seq_len) if options.random_offset else parts * options.seq_len
            )
            return first, np.minimum(stored - first, options.seq_len + 1)
        return None, np.minimum(stored, options.max_length + self._shift) if options.max_length else stored

    def _width(self, num_tokens: Array, source_ids: Array) -> int:
        if len(self._widths):
            return self._one_width or int(self._widths[source_ids].max(initial=self._widths.min()))
        return self._padding.width(int(num_tokens.max(initial=0)) - self._shift)

    def _close_cut_rows(self, tokens: Array, spans: Spans, num_tokens: Array) -> tuple[int, int]:
        """A row that `max_length` cuts keeps its closing special token. Returns the rows and the tokens cut."""
        if not self._options.max_length or not len(cut := np.flatnonzero(num_tokens < spans.lengths)):
            return 0, 0
        last_ids = spans.ids(spans.lengths - 1, 1)[cut, 0]
        closes = np.isin(last_ids, self._content.closing_ids)
        tokens[cut[closes], num_tokens[cut[0]] - 1] = last_ids[closes]
        return len(cut), int((spans.lengths - num_tokens).sum())

    def _separate(self, starts: Array, lengths: Array | int, labels: Array) -> Batch:
        """The keys that keep attention inside a document. No target in `labels` is left to cross into another."""
        width = labels.shape[1]
        if self._shift:
            labels.reshape(-1)[np.flatnonzero(starts[:, 1:])] = IGNORE_INDEX
        opens = starts[:, :-1].copy()
        if not isinstance(lengths, int):  # Padding is a sequence of its own.
            self._padding.fill(opens, lengths, False)
            opens[np.arange(len(opens)), (width - lengths if self._padding.left else lengths) % width] = True
        opens[:, 0] = True
        edges = [*opens.reshape(-1).nonzero()[0].tolist(), opens.size]
        sizes = list(map(int.__sub__, edges[1:], edges))
        keys: Batch = {}
        if "position_ids" in self._options.extra_keys or not self._shift:
            ramp = _ramp(width)
            keys["position_ids"] = np.frombuffer(b"".join([ramp[:size] for size in sizes]), ramp.format).reshape(
                labels.shape
            )
        if self._shift:
            return (
                {**keys, "cu_seq_lens": np.array(edges, np.int32)}
                if "cu_seq_lens" in self._options.extra_keys
                else keys
            )
        labels.reshape(-1)[edges[:-1]] = IGNORE_INDEX
        for side in "qk":
            keys[f"cu_seq_lens_{side}"], keys[f"max_length_{side}"] = np.array(edges, np.int32), max(sizes)
        return {**keys, "use_cache": False}


def _with_filler_rows(matrix: Array, num_rows: int) -> Array:
    return matrix if len(matrix) == num_rows else np.pad(matrix, ((0, num_rows - len(matrix)), (0, 0)))


@functools.lru_cache(maxsize=16)
def _ramp(width: int) -> memoryview:
    return np.arange(width, dtype=np.uint16 if width <= 1 << 16 else np.int32).data
