"""Conversations through a chat template, with the assistant's turns as the only targets."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tokenizers

from wdsgen.inputs.records import BadRecordError, describe
from wdsgen.tokenizing.chat_template import ChatTemplate, Message
from wdsgen.tokenizing.subword import SubwordEncoder
from wdsload.arrays import Array
from wdsload.errors import OptionError
from wdsload.format.tokenizer import parse_tokenizer

# Unicode sets these code points aside for a program's own use, so no real text holds them.
_NUMBER, _OPEN, _CLOSE, _ALIAS = "\ufdd1", "\ufdd2", "\ufdd3", "\ufdd4"
_RESERVED = re.compile("[\ufdd0-\ufdd4]")
_MARKED = re.compile(rf"{_NUMBER}(\d+){_OPEN}([^{_CLOSE}]*){_CLOSE}")
_NEXT_SPECIAL = re.compile(rf"\s*{_ALIAS}\d+{_ALIAS}")
_THINK_TAG = re.compile("(</?think>)")
_LAST_THINK_TAGS = re.compile(r"(</?think>\s*)+\Z")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class EncodedChat(NamedTuple):
    ids: Array
    targets: Array
    texts: list[str]
    """What the messages put into the rendered text."""
    num_reasonings_dropped: int


class _Passage(NamedTuple):
    """A stretch of a message's text between a pair of marks."""

    turn: int | None
    """The number of its message, if the assistant wrote it."""
    is_answer: bool
    space_before: str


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
        self._encoder, self._template = encoder, ChatTemplate(encoder.source.chat_template, encoder.source.tokens)
        self._generation_prompt = self._template.generation_prompt()
        backends = encoder.backends
        self._aliases = {name: f"{_ALIAS}{token['id']}{_ALIAS}" for name, token in backends.specials.items()}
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

    def encode(self, given: Any) -> EncodedChat:
        gaps, passages, cores, num_dropped = self._rendered(_messages(given))
        text, spans, last_turn = self._aliased(gaps[0]), list[tuple[int, int]](), None
        for before, passage, core, after in zip(gaps, passages, cores, map(self._aliased, gaps[1:]), strict=False):
            start = len(text)
            text += self._aliased(core) if self._encoder.parses_special_tokens else core
            if passage.turn is not None:
                start = spans.pop()[0] if passage.turn == last_turn else start - len(self._opening(before, passage))
                end_token = _NEXT_SPECIAL.match(after)
                spans.append((start, len(text) + (end_token.end() if end_token else 0)))
            text, last_turn = text + after, passage.turn
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        firsts, lasts = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        targets = np.zeros(len(firsts), bool)
        for start, stop in spans:
            targets |= (lasts > start) & (firsts < stop)
        return EncodedChat(self._real_ids[encoding.ids], targets, cores, num_dropped)

    def _rendered(self, messages: list[Message]) -> tuple[list[str], list[_Passage], list[str], int]:
        """The template's text around the passages, the passages, their text, and how many turns lost reasoning."""
        passages: list[_Passage] = []
        marked = [self._marked(message, number, passages) for number, message in enumerate(messages)]
        parts = _MARKED.split(self._template.render(marked))
        gaps, numbers, cores = parts[::3], list(map(int, parts[1::3])), parts[2::3]
        dropped = [passages[number] for number in set(range(len(passages))).difference(numbers)]
        del parts[1::3]
        unmarked = "".join(parts)
        if (
            _RESERVED.search(unmarked)
            or unmarked != self._template.render(messages)
            or any(p.is_answer for p in dropped)
        ):
            raise BadRecordError(
                "the chat template rewrites or drops its messages, so the assistant's turns cannot be found."
                " Tokenize it yourself and use --labels-field."
            )
        return gaps, [passages[number] for number in numbers], cores, len({p.turn for p in dropped} - {None})

    def _marked(self, message: Message, number: int, passages: list[_Passage]) -> Message:
        """Adds to `passages`. The marks go inside outer spaces and think tags, where templates trim and split."""
        marked = dict(message)
        for name, value in message.items():
            is_target = message["role"] == "assistant" and (name == "content" or name in _REASONING_FIELDS)
            # A template may compare the other fields, so they stay as they are unless they could forge a turn.
            if not (isinstance(value, str) and (is_target or name == "content" or self._encoder.spelled.search(value))):
                continue
            marked[name] = ""
            for before, core, after, tag in _split(value, at_think_tags=is_target):
                is_last, shown = name == "content" and not tag, core
                if core or is_last:  # An empty answer still has its end token for a target.
                    shown = f"{_NUMBER}{len(passages)}{_OPEN}{core}{_CLOSE}"
                    passages.append(_Passage(number if is_target else None, is_target and is_last, before))
                marked[name] += before + shown + after + tag
        return marked

    def _opening(self, gap: str, first: _Passage) -> str:
        """The end of the text before a turn's first passage that a model would write itself, such as "<think>"."""
        if self._generation_prompt and self._generation_prompt in gap:
            return self._aliased(gap.rpartition(self._generation_prompt)[2])
        if tags := _LAST_THINK_TAGS.search(gap):
            return self._aliased(tags[0])
        return first.space_before if gap.endswith(first.space_before) else ""

    def _aliased(self, text: str) -> str:
        return self._encoder.spelled.sub(lambda match: self._aliases[match[0]], text)


chat_encoder = functools.lru_cache(maxsize=1)(ChatEncoder)


def _messages(given: Any) -> list[Message]:
    """Messages as `role` and `content`, from that form or from ShareGPT's `from` and `value`."""
    if not isinstance(given, list | tuple) or not all(isinstance(message, Mapping) for message in given):
        raise BadRecordError(f"its messages are {describe(given)}, not a list of records. Check --messages-field.")
    messages: list[Message] = []
    for number, message in enumerate(given, 1):
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if not isinstance(role, str) or not isinstance(content, str):
            raise BadRecordError(
                f"message {number} needs a role and text content; its fields are {list(message)}. Fix it."
            )
        if any(isinstance(value, str) and _RESERVED.search(value) for value in message.values()):
            raise BadRecordError(f"message {number} holds one of U+FDD0 to U+FDD4, which are not text. Remove it.")
        if message.get("tool_calls"):
            raise BadRecordError(
                f"message {number} has tool calls, which cannot be marked as targets. Use --labels-field."
            )
        others = {name: value for name, value in message.items() if value is not None}
        messages.append({**others, "role": _SHAREGPT_ROLES.get(role.lower(), role.lower()), "content": content})
    return messages


def _split(text: str, at_think_tags: bool) -> list[tuple[str, str, str, str]]:
    """Each stretch between tags as its leading space, core, trailing space and the tag after it."""
    parts = _THINK_TAG.split(text) if at_think_tags else [text]
    stretches = []
    for stretch, tag in zip(parts[::2], [*parts[1::2], ""], strict=True):
        rest = stretch.lstrip()
        core = rest.rstrip()
        stretches.append((stretch[: len(stretch) - len(rest)], core, rest[len(core) :], tag))
    return stretches
