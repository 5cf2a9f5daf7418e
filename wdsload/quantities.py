"""Numbers as users give them."""

import re
from numbers import Integral, Real
from typing import Any

from wdsload.errors import OptionError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def whole_number(name: str, value: Any, lowest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) < 1 << 63:
        bound = f" from {lowest} up" if lowest >= 0 else ""
        raise OptionError(f"{name} is {value!r}. Give a whole number{bound}.")
    return int(value)


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1e9:
        raise OptionError(f"{name} is {value!r}. Give a number of seconds above 0.")
    return float(value)


def byte_count(name: str, value: Any) -> int:
    """A number of bytes, or text such as "256MB" or "1.5GiB"."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\+?\d{1,2})?) *([kmgt]i?|)b?", str(value).strip().lower())
    if not match or (count := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise OptionError(f'{name} is {value!r}. Give a size such as "256MB" or "50GB".')
    return count
