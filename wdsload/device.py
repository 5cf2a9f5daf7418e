"""Batches sent to a device in their narrow stored types, several in one copy, and widened there."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsload.arrays import Array, offsets
from wdsload.collate.rows import Batch
from wdsload.collate.tensors import final_dtype
from wdsload.errors import OptionError
from wdsload.extras import require

NUM_BUFFERS = 3
_ALIGN_BYTES = 64
_KNOW_UNSIGNED = ("cpu", "cuda")
"""To other devices, ids travel as signed numbers and are masked."""


class Link:
    """A device whose copies are done when the call returns."""

    def __init__(self, device: Any) -> None:
        self.torch, self.device = require("torch", "torch", "device="), device

    def allocate(self, size_bytes: int) -> Any:
        return self.torch.empty(size_bytes, dtype=self.torch.uint8, device="cpu")

    def copy(self, buffer: Any) -> tuple[Any, Any]:
        """The bytes on the device, and an event that passes once they are there."""
        return buffer.to(self.device, copy=True), None

    def wait(self, event: Any) -> None:
        """Block this thread until the event has passed."""

    def hand_over(self, packed: Any, event: Any) -> None:
        """Make a copy safe to read for the work that this thread queues next."""

    def widening(self, stored: np.dtype[Any], final: str) -> tuple[Any, Callable[[Any], Any]]:
        """The type that such an array travels as, and how it becomes a tensor of its own in the final type."""
        widen = functools.partial(self.torch.Tensor.to, dtype=getattr(self.torch, final), copy=True)
        if stored.kind != "u" or self.device.type in _KNOW_UNSIGNED:
            return getattr(self.torch, stored.name), widen
        return getattr(self.torch, stored.name[1:]), lambda ids: widen(ids).bitwise_and_(np.iinfo(stored).max)


class CudaLink(Link):
    def __init__(self, device: Any) -> None:
        super().__init__(device)
        if device.index is None:  # Each thread has a current device of its own.
            self.device = self.torch.device("cuda", self.torch.cuda.current_device())
        self._stream = self.torch.cuda.Stream(self.device)
        self._handed_over: Any = None

    def allocate(self, size_bytes: int) -> Any:
        with self.torch.cuda.device(self.device):  # Or every rank would open a context on the first GPU.
            return self.torch.empty(size_bytes, dtype=self.torch.uint8, device="cpu", pin_memory=True)

    def copy(self, buffer: Any) -> tuple[Any, Any]:
        with self.torch.cuda.stream(self._stream):
            return buffer.to(self.device, non_blocking=True), self._stream.record_event()

    def wait(self, event: Any) -> None:
        event.synchronize()

    def hand_over(self, packed: Any, event: Any) -> None:
        stream = self.torch.cuda.current_stream(self.device)
        if self._handed_over != (stream, event):
            stream.wait_event(event)
            packed.record_stream(stream)  # Or the allocator could reuse its memory before the widening has run.
            self._handed_over = stream, event


def checked_device(device: Any) -> Any:
    torch = require("torch", "torch", "device=")
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise OptionError(f'device is {device!r}. Give a torch device, such as "cuda" or "cuda:1".') from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise OptionError(f"device is {str(device)!r}, and torch sees {torch.cuda.device_count()} GPUs. Leave it out.")
    return device


def open_link(device: Any) -> Link:
    device = checked_device(device)
    return CudaLink(device) if device.type == "cuda" else Link(device)


class Sent(NamedTuple):
    batch: Batch
    """Each of its arrays is a narrow view of `packed`."""
    widenings: dict[str, Callable[[Any], Any]]
    packed: Any
    event: Any


class Feeder:
    """Any one thread at a time draws from `send`, ahead of the one that calls `receive`."""

    def __init__(self, link: Link, at_once: int) -> None:
        self._link, self._at_once = link, at_once
        self._turns = itertools.cycle(range(NUM_BUFFERS))
        self._buffers: list[Any] = [None] * NUM_BUFFERS
        self._events: list[Any] = [None] * NUM_BUFFERS
        self._widening = functools.cache(lambda key, stored: link.widening(stored, final_dtype(key, stored)))

    def send(self, batches: Iterator[Batch]) -> Iterator[Sent]:
        while some := list(itertools.islice(batches, self._at_once)):
            places = [(at, key) for at, batch in enumerate(some) for key in batch if type(batch[key]) is np.ndarray]
            arrays = [some[at][key] for at, key in places]
            starts = offsets([array.nbytes + -array.nbytes % _ALIGN_BYTES for array in arrays]).tolist()
            packed, event = self._copy(arrays, starts)
            typed, sent = functools.cache(packed.view), [Sent(batch, {}, packed, event) for batch in some]
            for (at, key), array, start in zip(places, arrays, starts, strict=False):
                dtype, sent[at].widenings[key] = self._widening(key, array.dtype)
                some[at][key] = typed(dtype).as_strided(array.shape, _strides(array.shape), start // array.itemsize)
            yield from sent

    def receive(self, sent: Sent) -> Batch:
        """The widening is queued on the caller's stream, so the tensors are like any that the caller makes."""
        batch, widenings, packed, event = sent
        self._link.hand_over(packed, event)
        for key, widen in widenings.items():
            batch[key] = widen(batch[key])
        return batch

    def _copy(self, arrays: Sequence[Array], starts: list[int]) -> tuple[Any, Any]:
        link, turn = self._link, next(self._turns)
        if self._events[turn] is not None:
            link.wait(self._events[turn])  # The last copy out of this buffer must be over.
        if self._buffers[turn] is None or len(self._buffers[turn]) < starts[-1]:
            self._buffers[turn] = link.allocate(starts[-1] * 5 // 4)
        host = self._buffers[turn].numpy()
        for array, start in zip(arrays, starts, strict=False):
            np.ndarray(array.shape, array.dtype, host, start)[...] = array
        packed, self._events[turn] = link.copy(self._buffers[turn][: starts[-1]])
        return packed, self._events[turn]


@functools.lru_cache(maxsize=4096)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
