"""The table of sample kinds: for each, the function that turns a block's tar bytes into a list of samples."""

from collections.abc import Callable
from typing import Any

from wdsload.format import foreign, qa, tokens
from wdsload.format.manifest import Content, Shard
from wdsload.format.samples import Wanted

DECODERS: dict[str, Callable[[bytes, Shard, Content, Wanted], list[Any]]] = {
    "windows": tokens.decode,
    "documents": tokens.decode,
    "qa": qa.decode,
    "foreign": foreign.decode,
}
