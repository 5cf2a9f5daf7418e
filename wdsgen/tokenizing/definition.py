"""Finding a tokenizer's files, on disk or on the Hugging Face Hub, and reading its special tokens from them."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from wdsload.errors import OptionError


@dataclass(frozen=True)
class Definition:
    name: str
    json: bytes = field(repr=False)
    tokens: dict[str, str]
    """Spellings by role: eos_token, pad_token and the like."""
    eos_id: int | None = None
    chat_template: str | None = None


def find_definition(tokenizer: Any, *, for_chat: bool) -> Definition:
    """`tokenizer` is a hub name, a folder, a tokenizer.json, or a tokenizer of `tokenizers` or Transformers."""
    if not isinstance(tokenizer, str | os.PathLike):
        return _from_object(tokenizer)
    name = os.fspath(tokenizer)
    if not os.path.exists(name):
        return _from_files(name, lambda file: _from_hub(name, file), "tokenizer.json", for_chat)
    path = os.path.abspath(name)
    folder, main = (path, "tokenizer.json") if os.path.isdir(path) else os.path.split(path)
    shown = stored_name(folder) if main == "tokenizer.json" else main
    return _from_files(shown, lambda file: _read(os.path.join(folder, file)), main, for_chat)


def stored_name(name: str) -> str:
    """A hub name, or the last part of a path, so that a dataset does not depend on where it was written."""
    return os.path.basename(os.path.abspath(name)) if os.path.exists(name) else name


def _from_object(tokenizer: Any) -> Definition:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise OptionError(
            f"tokenizer is a {type(tokenizer).__name__}. Give a hub name, a path, 'bytes', 'chars' or a fast tokenizer."
        )
    name = getattr(tokenizer, "name_or_path", "") or "custom"
    settings = {
        **getattr(tokenizer, "special_tokens_map", {}),
        "chat_template": getattr(tokenizer, "chat_template", None),
    }
    return Definition(stored_name(name), backend.to_str().encode(), _tokens(settings), None, _template(settings))


def _from_files(name: str, read: Callable[[str], bytes | None], main: str, for_chat: bool) -> Definition:
    def settings_in(file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(read(file) or b"{}"))
        except (ValueError, TypeError) as error:
            raise OptionError(
                f"{file} of the tokenizer {name!r} is not valid JSON ({error}). Fetch it again."
            ) from None

    if (definition := read(main)) is None:
        raise OptionError(f"The tokenizer {name!r} has no tokenizer.json. Save it with Transformers' save_pretrained.")
    settings = settings_in("tokenizer_config.json")
    tokens = _tokens(settings)
    eos_id = None if "eos_token" in tokens else settings_in("config.json").get("eos_token_id")
    own_file = read("chat_template.jinja") if for_chat else None  # As in Transformers, it comes before the settings.
    template = own_file.decode() if own_file else _template(settings)
    return Definition(name, definition, tokens, eos_id[0] if isinstance(eos_id, list) else eos_id, template)


def _tokens(settings: dict[str, Any]) -> dict[str, str]:
    found = {role: value.get("content") if isinstance(value, dict) else value for role, value in settings.items()}
    return {role: value for role, value in found.items() if role.endswith("_token") and isinstance(value, str)}


def _template(settings: dict[str, Any]) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def _from_hub(name: str, file: str) -> bytes | None:
    """A file that is in the local cache is used without asking the hub, so a job's machines agree and work offline."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        cached = huggingface_hub.try_to_load_from_cache(name, file)
        if cached is not None:
            return _read(cached) if isinstance(cached, str) else None
        return _read(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # The hub's errors come from several HTTP libraries.
        is_unanswered = isinstance(error, errors.LocalEntryNotFoundError)
        status = getattr(getattr(error.__cause__ if is_unanswered else error, "response", None), "status_code", None)
        if isinstance(error, errors.EntryNotFoundError) and not is_unanswered:
            return None
        # Offline, a cached tokenizer does without its optional files. A hub that is failing may well have them.
        if not file.startswith("tokenizer") and (status in (401, 403, 404) or (is_unanswered and status is None)):
            return None
        raise OptionError(
            f"The tokenizer {name!r} is not a local path, and its {file} cannot be fetched from the Hugging Face Hub"
            f" ({type(error).__name__}). Check the name, the network and HF_TOKEN, or use bytes or chars."
        ) from None
