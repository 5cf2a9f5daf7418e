"""Conversations through a chat template, with the assistant's turns as the only targets."""

import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import msgspec
import numpy as np
import tokenizers

from wdsgen.inputs.records import BadRecordError, describe
from wdsgen.tokenizing.subword import SubwordEncoder
from wdsload.arrays import Array
from wdsload.errors import OptionError
from wdsload.format.tokenizer import parse_tokenizer

# Unicode sets these code points aside for a program's own use, so no real text holds them.
_OPEN_TARGET, _OPEN_OTHER, _CLOSE, _ALIAS = "\ufdd1", "\ufdd2", "\ufdd3", "\ufdd4"
_RESERVED = re.compile("[\ufdd0-\ufdd4]")
_MARKED = re.compile(f"([{_OPEN_TARGET}{_OPEN_OTHER}])([^{_CLOSE}]*){_CLOSE}")
_NEXT_SPECIAL = re.compile(rf"\s*{_ALIAS}\d+{_ALIAS}")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class ChatEncoder:
    """Renders a conversation with each message's text marked, so it knows which characters the template wrote.

    Only the template's special tokens count as such. They are swapped for aliases that the tokenizer matches, while it
    reads the real spellings, which can only come from a message, as text.
    """

    def __init__(self, encoder: SubwordEncoder) -> None:
        if not encoder.source.chat_template:
            raise OptionError(
                f"--messages-field needs a chat template, and {encoder.source.name!r} has none."
                " Use an instruction-tuned model's tokenizer, or --prompt-field and --response-field."
            )
        self._encoder, self._template = encoder, _compile(encoder.source.chat_template)
        backends = encoder.backends
        self._aliases = {name: f"{_ALIAS}{token['id']}{_ALIAS}" for name, token in backends.specials.items()}
        self._specials = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)")
        self._backend = parse_tokenizer(msgspec.json.encode({**backends.without_specials(), "post_processor": None}))
        flags = ("lstrip", "rstrip", "normalized")
        self._backend.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[name], **{flag: token[flag] for flag in flags})
                for name, token in backends.specials.items()
            ]
        )
        self._real_ids = np.arange(encoder.vocab_size + len(self._aliases))
        for name, token in backends.specials.items():
            self._real_ids[self._backend.token_to_id(self._aliases[name])] = token["id"]

    def encode(self, given: Any) -> tuple[Array, Array, list[str]]:
        """The ids, which of them are targets, and the messages' texts."""
        messages = _messages(given)
        marked = self._render([{**message, "content": _marked(message)} for message in messages])
        if _RESERVED.sub("", marked) != self._render(messages):
            raise BadRecordError(
                "the chat template rewrites its messages, so the assistant's turns cannot be found."
                " Tokenize it yourself and use --labels-field."
            )
        parts = _MARKED.split(
            marked
        )  # The template's text, then a mark, a message and more of the template's, in turn.
        text, spans = self._aliased(parts[0]), []
        for mark, content, following in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            start = len(text) - (_own_space(text, messages, content) if mark == _OPEN_TARGET else 0)
            text += self._aliased(content) if self._encoder.parses_special_tokens else content
            end_token = _NEXT_SPECIAL.match(after := self._aliased(following))
            if mark == _OPEN_TARGET:
                spans.append((start, len(text) + (end_token.end() if end_token else 0)))
            text += after
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        firsts, lasts = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        targets = np.zeros(len(firsts), bool)
        for start, stop in spans:
            targets |= (lasts > start) & (firsts < stop)
        return self._real_ids[encoding.ids], targets, [message["content"] for message in messages]

    def _aliased(self, text: str) -> str:
        return self._specials.sub(lambda match: self._aliases[match[0]], text)

    def _render(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=False, **self._encoder.source.tokens)
        except (jinja2.TemplateError, TypeError, LookupError) as error:
            raise BadRecordError(f"the chat template refuses it: {error}. Fix the conversation.") from None


chat_encoder = functools.lru_cache(maxsize=1)(ChatEncoder)


def _messages(given: Any) -> list[dict[str, Any]]:
    """Messages as `role` and `content`, from that form or from ShareGPT's `from` and `value`."""
    if not isinstance(given, list | tuple) or not all(isinstance(message, Mapping) for message in given):
        raise BadRecordError(f"its messages are {describe(given)}, not a list of records. Check --messages-field.")
    messages = []
    for number, message in enumerate(given, 1):
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if not isinstance(role, str) or not isinstance(content, str) or _RESERVED.search(content):
            raise BadRecordError(
                f"message {number} needs a role and text content; its fields are {list(message)}. Fix it."
            )
        if message.get("tool_calls"):
            raise BadRecordError(
                f"message {number} has tool calls, which cannot be marked as targets. Use --labels-field."
            )
        others = {name: value for name, value in message.items() if value is not None}
        messages.append({**others, "role": _SHAREGPT_ROLES.get(role.lower(), role.lower()), "content": content})
    return messages


def _marked(message: Mapping[str, Any]) -> str:
    """The marks go inside any outer spaces, which a template may trim."""
    content: str = message["content"]
    start = len(content) - len(content.lstrip())
    stop = max(start, len(content.rstrip()))
    mark = _OPEN_TARGET if message["role"] == "assistant" else _OPEN_OTHER
    return f"{content[:start]}{mark}{content[start:stop]}{_CLOSE}{content[stop:]}"


def _own_space(text: str, messages: list[dict[str, Any]], core: str) -> int:
    """How much of the space that ends `text` belongs to the message with this core."""
    leads = (
        message["content"].partition(core)[0] for message in messages if core and message["content"].strip() == core
    )
    return max((len(lead) for lead in leads if text.endswith(lead)), default=0)


def _compile(template: str) -> jinja2.Template:
    """With the settings and helpers that Transformers gives a chat template."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.datetime.now().strftime)
    # Transformers' own tag marks targets and prints its body.
    plain = re.sub(
        r"(\{%-?\s*)(end)?generation(\s*-?%\})",
        lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}",
        template,
    )
    try:
        return environment.from_string(plain)
    except jinja2.TemplateError as error:
        raise OptionError(f"The tokenizer's chat template cannot be read: {error}. Use --labels-field.") from None
