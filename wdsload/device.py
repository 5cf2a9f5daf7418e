"""Batches sent to a device in their narrow stored types, and widened there."""

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np

from wdsload.arrays import offsets
from wdsload.collate.rows import Batch
from wdsload.collate.tensors import final_dtype
from wdsload.errors import OptionError
from wdsload.extras import require

NUM_BUFFERS = 3
_ALIGN_BYTES = 64


class Link:
    """A device whose copies are done when the call returns."""

    def __init__(self, device: Any) -> None:
        self.torch, self.device = require("torch", "torch", "device="), device

    def allocate(self, size_bytes: int) -> Any:
        return self.torch.empty(size_bytes, dtype=self.torch.uint8)

    def aside(self) -> contextlib.AbstractContextManager[Any]:
        """Work queued under this runs beside the model's."""
        return contextlib.nullcontext()

    def copy(self, buffer: Any) -> Any:
        return buffer.to(self.device, copy=True)

    def mark(self) -> Any:
        """An event that passes once the work queued so far is done."""

    def wait(self, event: Any) -> None:
        """Block this thread until the event has passed."""

    def hand_over(self, event: Any, tensors: list[Any]) -> None:
        """Make the tensors safe for the caller to use."""


class CudaLink(Link):
    def __init__(self, device: Any) -> None:
        super().__init__(device)
        if device.index is None:  # Each thread has a current device of its own.
            self.device = self.torch.device("cuda", self.torch.cuda.current_device())
        self._stream = self.torch.cuda.Stream(self.device)

    def allocate(self, size_bytes: int) -> Any:
        return self.torch.empty(size_bytes, dtype=self.torch.uint8, pin_memory=True)

    def aside(self) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any] = self.torch.cuda.stream(self._stream)
        return context

    def copy(self, buffer: Any) -> Any:
        return buffer.to(self.device, non_blocking=True)

    def mark(self) -> Any:
        return self._stream.record_event()

    def wait(self, event: Any) -> None:
        event.synchronize()

    def hand_over(self, event: Any, tensors: list[Any]) -> None:
        stream = self.torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(stream)  # Or the allocator could reuse its memory while the model still reads it.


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
    event: Any


class Feeder:
    """One thread calls `send`, ahead of the one that calls `receive`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._turns = itertools.cycle(range(NUM_BUFFERS))
        self._buffers: list[Any] = [None] * NUM_BUFFERS
        self._events: list[Any] = [None] * NUM_BUFFERS

    def send(self, batch: Batch) -> Sent:
        """Pack the arrays into one buffer, queue one copy of it, and queue their widening."""
        link, turn = self._link, next(self._turns)
        arrays = {key: value for key, value in batch.items() if type(value) is np.ndarray}
        starts = offsets([array.nbytes + -array.nbytes % _ALIGN_BYTES for array in arrays.values()]).tolist()
        if self._events[turn] is not None:
            link.wait(self._events[turn])  # The last copy out of this buffer must be over.
        with link.aside():
            if self._buffers[turn] is None or len(self._buffers[turn]) < starts[-1]:
                self._buffers[turn] = link.allocate(starts[-1] * 5 // 4)
            host = self._buffers[turn].numpy()
            for array, start in zip(arrays.values(), starts, strict=False):
                host[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
            packed = link.copy(self._buffers[turn][: starts[-1]])
            tensors = {
                key: self._widen(packed[start : start + array.nbytes], key, array)
                for (key, array), start in zip(arrays.items(), starts, strict=False)
            }
            self._events[turn] = link.mark()
        return Sent({**batch, **tensors}, self._events[turn])

    def receive(self, sent: Sent) -> Batch:
        self._link.hand_over(sent.event, [value for value in sent.batch.values() if self._link.torch.is_tensor(value)])
        return sent.batch

    def _widen(self, data: Any, key: str, array: Any) -> Any:
        torch = self._link.torch
        # Not every device computes with unsigned types, so ids travel as signed ones and are masked.
        stored = data.view(getattr(torch, array.dtype.name.removeprefix("u"))).view(array.shape)
        tensor = stored.to(getattr(torch, final_dtype(key, array)), copy=True)
        return tensor.bitwise_and_((1 << 8 * array.itemsize) - 1) if array.dtype.kind == "u" else tensor
