"""The errors that both packages raise. Each message names the thing, the value and the next step."""


class WdsError(Exception):
    """Any error that the user can act on. Commands print these without a traceback."""


class OptionError(WdsError, ValueError):
    """An option is invalid, or cannot apply to this data."""


class InputError(WdsError, ValueError):
    """A file given to the writer cannot be read as asked."""


class DataError(WdsError):
    """A manifest or shard is damaged, cut, or not the one expected."""


class StorageError(WdsError, OSError):
    """A file cannot be reached, read or written."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file does not exist."""


class StateError(WdsError, ValueError):
    """A loader state does not fit this loader, or cannot be known."""


class NoLengthError(WdsError, TypeError):
    """The loader has no length. It is a TypeError because `list()` and trainers expect one."""


class MissingExtraError(WdsError, ImportError):
    """An optional dependency is not installed."""
