"""What a file's path says about it: its format, split and language. Also the spelling of those names."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from wdsload.storage.compressed import DECOMPRESSORS

FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".npy", ".bin", ".ds"), "tokens"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
}
SPLIT_WORDS = {
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    "test": "test",
    "train": "train",
}

_SPLIT_IN_NAME = re.compile(r"(?:^(?P<stem>[a-z]+)$|(?:^|[._-])(?P<word>[a-z]+)[._-]?\d+(?:-of-\d+(?:-[0-9a-f]+)?)?$)")
_ISO_639_1 = (
    "aa ab ae af ak am an ar as av ay az ba be bg bi bm bn bo br bs ca ce ch co cr cs cu cv cy da de dv dz ee el en eo "
    "es et eu fa ff fi fj fo fr fy ga gd gl gn gu gv ha he hi ho hr ht hu hy hz ia id ie ig ii ik io is it iu ja jv ka "
    "kg ki kj kk kl km kn ko kr ks ku kv kw ky la lb lg li ln lo lt lu lv mg mh mi mk ml mn mr ms mt my na nb nd ne ng "
    "nl nn no nr nv ny oc oj om or os pa pi pl ps pt qu rm rn ro ru rw sa sc sd se sg si sk sl sm sn so sq sr ss st su "
    "sv sw ta te tg th ti tk tl tn to tr ts tt tw ty ug uk ur uz ve vi vo wa wo xh yi yo za zh zu"
)
_LANGUAGE = re.compile(
    rf"(?:{_ISO_639_1.replace(' ', '|')})(?:[-_](?:[A-Z]{{2}}|[A-Z][a-z]{{3}}))?|[a-z]{{3}}_[A-Z][a-z]{{3}}"
)


def name_parts(name: str) -> tuple[str, str | None, str | None]:
    """A file name's stem, its format if the suffix tells one, and its compression suffix."""
    stem, suffix = _last_suffix(name)
    compression = suffix if suffix in DECOMPRESSORS else None
    if compression:
        name = stem
        stem, suffix = _last_suffix(name)
    if suffix in FORMAT_BY_SUFFIX:
        return stem, FORMAT_BY_SUFFIX[suffix], compression
    return (stem if stem.lower() in SPLIT_WORDS else name), None, compression


def split_of(stem: str, folders: Sequence[str]) -> str:
    """By the stem, the word before a shard number, or the nearest of `folders`, which are listed outermost first."""
    match = _SPLIT_IN_NAME.search(stem.lower())
    words = [match["stem"] or match["word"] if match else "", *(folder.lower() for folder in reversed(folders))]
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), "train")


def language_of(stem: str, folders: Sequence[str]) -> str | None:
    """A language code that is a dotted part of the stem, as in `xquad.de`, or names a folder, as in `de/train`."""
    names = [*reversed(stem.split(".")), *reversed(folders)]
    return next((name for name in names if _LANGUAGE.fullmatch(name)), None)


@functools.lru_cache(maxsize=4096)
def tidy_label(label: str) -> str:
    """One spelling for a language that was typed in several, such as "en", "EN" and "en."."""
    label = unicodedata.normalize("NFKC", label).strip()
    code = label.rstrip(".").lower()
    return code if code in _ISO_639_1.split() else label


def _last_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if stem else (name, "")
