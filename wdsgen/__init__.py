"""Text to WebDataset shards. Each `wdsgen` command is a thin layer over one of these functions."""

from typing import TYPE_CHECKING

from wdsload import __version__
from wdsload.lazy import importer

if TYPE_CHECKING:
    from wdsgen.adopt import index
    from wdsgen.inspection.describe import info
    from wdsgen.inspection.report import report
    from wdsgen.inspection.samples import cat
    from wdsgen.inspection.verification import verify
    from wdsgen.merging import merge
    from wdsgen.teacher.write import write_teacher
    from wdsgen.write import write_docs, write_qa, write_tokens

__all__ = [
    "__version__",
    "cat",
    "index",
    "info",
    "merge",
    "report",
    "verify",
    "write_docs",
    "write_qa",
    "write_teacher",
    "write_tokens",
]

# Imported on first use, so that `wdsgen --help` does not wait for NumPy.
_MODULES = {
    "cat": "inspection.samples",
    "index": "adopt",
    "info": "inspection.describe",
    "merge": "merging",
    "report": "inspection.report",
    "verify": "inspection.verification",
    "write_docs": "write",
    "write_qa": "write",
    "write_teacher": "teacher.write",
    "write_tokens": "write",
}
__getattr__ = importer(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
