"""Flags that several commands share."""

import json
from collections.abc import Callable
from typing import Any

import click
from click import option

Decorator = Callable[[Any], Any]


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def is_quiet(quiet: bool) -> bool:
    """--quiet may stand before the command or after it."""
    return quiet or bool(click.get_current_context().find_root().params.get("quiet"))


def _storage_options(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        options = json.loads(text or "{}")
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise click.BadParameter("""give a JSON object, such as '{"anon": true}'.""")
    return options


# Locations may be URLs, so they are plain paths to click, which then completes file names.
LOCATION = click.Path(readable=False)

quiet = option("-q", "--quiet", is_flag=True, help="Print no progress and no summary.")
storage = together(
    option("--storage-options", metavar="JSON", callback=_storage_options, help="Settings for remote storage."),
    option(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="Give up on remote storage after this long with no progress.  [default: 60]",
    ),
)
output = option(
    "-o", "--output", required=True, type=LOCATION, metavar="OUT", help="A folder, or a URL such as s3://..."
)
overwrite = option("--overwrite", is_flag=True, help="Replace the dataset in OUT, once the new one is whole.")
append = option("--append", is_flag=True, help="Add to the dataset in OUT.")
task = option("--task", metavar="I/N", help="Write only part I of N, counted from 0. Join the parts with merge.")
shards = together(
    option("--compression", type=click.Choice(["zstd", "gzip", "none"]), help="[default: zstd]"),
    option("--shard-size", metavar="SIZE", help="The most that a shard takes on disk.  [default: 256MB]"),
)
parallel = together(
    option("--workers", type=int, metavar="N", help="Cores to use.  [default: all that are available]"),
    option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    task,
)

writer = together(
    click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=LOCATION),
    output,
    option("--tokenizer", metavar="T", help="A hub name, a path, bytes or chars."),
)
routing = together(
    option("--split", metavar="NAME", help="Put all input here.  [default: by each file's path, else train]"),
    option("--val-fraction", type=float, metavar="F", help="Hold out this part of train as validation."),
    option("--language", metavar="NAME", help="The language of all input."),
    option("--language-field", metavar="FIELD", help="The field that holds each record's language."),
)
documents = together(
    option("--text-field", metavar="FIELD", help="The field of text or ids.  [default: text, content or input_ids]"),
    option("--lines", is_flag=True, help="Make each line of a text file a document."),
    option("--dtype", metavar="TYPE", help="The type of a token file that has no header, such as uint16."),
    option("--vocab-size", type=int, metavar="N", help="For ids with no tokenizer.  [default: the largest id + 1]"),
    option("--eos-id", type=int, metavar="ID", help="The end token, where no tokenizer names it."),
    option("--prompt-field", metavar="FIELD", help="Fine-tuning: text that is not a target."),
    option("--response-field", metavar="FIELD", help="Fine-tuning: the text to learn after the prompt."),
    option("--messages-field", metavar="FIELD", help="Fine-tuning: a conversation, through the chat template."),
    option("--labels-field", metavar="FIELD", help="Fine-tuning: labels for ids, with -100 on what is no target."),
)
reading = together(
    option("--parse-special-tokens", is_flag=True, help="Read a special token's spelling as that token, not as text."),
    option(
        "--format", metavar="NAME", help="text, jsonl, json, csv, tsv, parquet, arrow or tokens.  [default: by suffix]"
    ),
    option("--encoding", metavar="NAME", help="[default: utf-8]"),
    option("--encoding-errors", type=click.Choice(["strict", "replace", "ignore"]), help="[default: strict]"),
    option("--no-quotes", is_flag=True, help="In CSV and TSV, quotes are plain text."),
    option("--skip-bad", is_flag=True, help="Leave out bad records, and count and list them."),
)
running = together(
    shards,
    option("--unit-size", metavar="SIZE", help="The input of one restartable unit of work.  [default: 256MB]"),
    parallel,
    append,
    overwrite,
    storage,
    quiet,
)
