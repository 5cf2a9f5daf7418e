"""The table of collators, and what each needs to know about the catalog."""

import functools
from collections.abc import Callable

from wdsload.catalog import Catalog
from wdsload.collate.foreign import ForeignBundle
from wdsload.collate.qa import PairBundle
from wdsload.collate.rows import Collator
from wdsload.collate.tokens import TokenBundle


def _windows(catalog: Catalog) -> Collator:
    widths = [catalog.options.seq_len or dataset.content.seq_len or 0 for dataset in catalog.datasets]
    by_source = widths if len(widths) > 1 else widths * len(catalog.source_names)
    return functools.partial(TokenBundle, catalog.content, catalog.options, by_source)


def _documents(catalog: Catalog) -> Collator:
    return functools.partial(TokenBundle, catalog.content, catalog.options, ())


def _pairs(catalog: Catalog) -> Collator:
    repeated_ids = [dataset.repeated_page_ids for dataset in catalog.datasets]
    return functools.partial(PairBundle, catalog.content, catalog.options, repeated_ids)


def _foreign(catalog: Catalog) -> Collator:
    names = [catalog.dataset(at).store.describe(shard.path) for at, shard in enumerate(catalog.shards)]
    return functools.partial(ForeignBundle, names)


COLLATORS: dict[str, Callable[[Catalog], Collator]] = {
    "windows": _windows,
    "documents": _documents,
    "qa": _pairs,
    "foreign": _foreign,
}
