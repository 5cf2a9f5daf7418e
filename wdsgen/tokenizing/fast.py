"""fastokens, for the kinds of tokenizer on which the tests show it to give the same ids as `tokenizers`."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from wdsload.arrays import Array

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_SPLIT = {"type": "Split", "behavior": "Isolated", "invert": False}

PRE_TOKENIZERS: dict[str, list[dict[str, Any]]] = {
    "GPT-2": [_BYTES],
    "SmolLM": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "Llama 3": [{**_SPLIT, "pattern": {"Regex": _WORDS % "{1,3}"}}, {**_BYTES, "use_regex": False}],
    "Qwen 2": [{**_SPLIT, "pattern": {"Regex": _WORDS % ""}}, {**_BYTES, "use_regex": False}],
}


class FastTokenizer:
    def __init__(self, parsed: dict[str, Any]) -> None:
        import fastokens

        plain = {**parsed, **dict.fromkeys(("normalizer", "post_processor", "truncation", "padding"))}
        self._backend = fastokens.Tokenizer.from_json_str(msgspec.json.encode(plain).decode())
        self._needs_nfc = parsed.get("normalizer") is not None

    @staticmethod
    def suits(parsed: dict[str, Any]) -> bool:
        """Byte-level BPE behind one of PRE_TOKENIZERS, with no normalizer but NFC."""
        model, splitter = parsed["model"], parsed.get("pre_tokenizer") or {}
        steps = [
            {**({"use_regex": True} if step.get("type") == "ByteLevel" else {}), **step}
            for step in splitter.get("pretokenizers", [splitter])
        ]
        unusual = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
        ordinary = [token for token in parsed.get("added_tokens", []) if not token["special"]]
        specials = "\0".join(token["content"] for token in parsed.get("added_tokens", []) if token["special"])
        return (
            "merges" in model
            and not any(map(model.get, unusual))
            and parsed.get("normalizer") in (None, {"type": "NFC"})
            and [{k: v for k, v in step.items() if k != "trim_offsets"} for step in steps] in PRE_TOKENIZERS.values()
            and not any(token[name] for token in ordinary for name in ("lstrip", "rstrip", "single_word"))
            and not any(token["content"] in specials for token in ordinary)
        )

    def declined(self, texts: Sequence[str]) -> list[int]:
        """The texts that NFC would change. The two libraries know different versions of Unicode."""
        return (
            [at for at, text in enumerate(texts) if not unicodedata.is_normalized("NFC", text)]
            if self._needs_nfc
            else []
        )

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        ids, edges = self._backend.encode_batch_flat(texts, split_special_tokens=True)
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(edges, "<i8"))
