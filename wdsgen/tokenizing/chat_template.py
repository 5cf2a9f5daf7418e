"""A chat template, rendered as Transformers renders it."""

import datetime
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from wdsgen.inputs.records import BadRecordError
from wdsload.errors import OptionError

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self._template, self._variables = _compile(source), {"tools": None, "documents": None, **tokens}

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=add_generation_prompt, **self._variables
            )
        except (jinja2.TemplateError, TypeError, LookupError) as error:
            raise BadRecordError(f"the chat template refuses it: {error}. Fix the conversation.") from None

    def generation_prompt(self) -> str:
        """What the template adds to make a model answer. Some add nothing."""
        question = [{"role": "user", "content": "?"}]
        try:
            closed, prompted = self.render(question), self.render(question, add_generation_prompt=True)
        except BadRecordError:
            return ""
        return prompted.removeprefix(os.path.commonprefix([closed, prompted]))  # noqa: RUF071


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
