"""The commands that write datasets."""

from collections.abc import Callable
from typing import Any

import click
from click import option

import wdsgen
from wdsgen.cli import flags


def _run(write: Callable[..., Any], *arguments: Any, quiet: bool, **options: Any) -> None:
    quiet = flags.is_quiet(quiet)
    summary = write(
        *arguments, progress=not quiet, **{name: value for name, value in options.items() if value is not False}
    )
    if not quiet:
        click.echo(summary)


def _paths(inputs: tuple[str, ...]) -> list[Any]:
    """From Python, a list of strings may be texts. Here it never is."""
    from wdsgen.inputs.discovery import Pattern

    return list(map(Pattern, inputs))


@click.command(short_help="Write fixed-length windows of tokens.")
@flags.writer
@option("--seq-len", type=int, required=True, metavar="N", help="Inputs in a window, which stores N + 1 tokens.")
@option("--stride", type=int, metavar="N", help="Tokens between the starts of training windows.  [default: seq-len]")
@option(
    "--pack", type=click.Choice(["concat", "best-fit"]), help="best-fit cuts no document that fits.  [default: concat]"
)
@flags.together(flags.routing, flags.documents, flags.reading, flags.running)
def tokens(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Write fixed-length windows from text or token files. INPUT is a file, folder, glob, brace pattern, URL or -.

    \b
    Examples:
      wdsgen tokens corpus.jsonl -o data/web --seq-len 1024 --tokenizer gpt2 --val-fraction 0.01
      wdsgen tokens train.bin val.bin -o data/owt --seq-len 1024 --dtype uint16
    """
    _run(wdsgen.write_tokens, _paths(inputs), output, **options)


@click.command(short_help="Write one sample for each document.")
@flags.writer
@option("--max-length", type=int, metavar="N", help="The most tokens in a sample.")
@option("--overflow", type=click.Choice(["split", "truncate"]), help="For longer documents.  [default: split]")
@flags.together(flags.routing, flags.documents, flags.reading, flags.running)
def docs(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Write one sample for each document, from text or token lists.

    \b
    Examples:
      wdsgen docs articles/ -o data/articles --tokenizer gpt2 --max-length 2048
      wdsgen docs chats.jsonl -o data/sft --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --messages-field messages
    """
    _run(wdsgen.write_docs, _paths(inputs), output, **options)


@click.command(short_help="Write pages of question-answer pairs.")
@flags.writer
@option("--max-length", type=int, metavar="N", help="Truncate each question and answer to N tokens.")
@option("--question-prefix", metavar="TEXT", help="Put before each question, such as 'query: '.")
@option("--answer-prefix", metavar="TEXT", help="Put before each answer.")
@option("--question-field", metavar="FIELD", help="[default: question]")
@option("--answer-field", "--text-field", "answer_field", metavar="FIELD", help="[default: answer or answers]")
@option("--page-id-field", metavar="FIELD", help="[default: id for pages; page_id, page, context or id for rows]")
@option("--domain-field", metavar="FIELD", help="[default: domain]")
@flags.together(flags.routing, flags.reading, flags.running)
def qa(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Write pages of question-answer pairs, from nested records, flat rows with a page id, or SQuAD JSON.

    Without --tokenizer the text itself is stored. Language and split come from an option, a field or the path.

    \b
    Example:
      wdsgen qa mfaq/data -o data/faq --tokenizer FacebookAI/xlm-roberta-base --max-length 128
    """
    _run(wdsgen.write_qa, _paths(inputs), output, **options)


@click.command(short_help="Add a teacher's logits to a dataset.")
@click.argument("dataset", type=flags.LOCATION)
@flags.output
@option("--model", metavar="NAME", help="A Transformers causal model: a hub name or a path.")
@option(
    "--logits",
    type=flags.LOCATION,
    metavar="FILE",
    help="[samples, positions, vocabulary] in .pt, .npy or .safetensors.",
)
@option("--top-k", type=int, metavar="K", help="Store the K likeliest tokens.  [default: 64]")
@option("--draws", type=int, metavar="N", help="Store N unbiased draws instead.")
@option("--dense", is_flag=True, help="Store the whole vocabulary instead.")
@option(
    "--temperature", type=float, multiple=True, metavar="T", help="Also serve T, besides 1, 2 and 4. May be repeated."
)
@option("--documents-alone", is_flag=True, help="Show the model each document of a window by itself.")
@option("--logits-padding-side", type=click.Choice(["right", "left"]), help="[default: right]")
@option("--split", metavar="NAME", help="Copy only this split.")
@option("--batch-size", type=int, metavar="N", help="Sequences in one forward pass.  [default: 8]")
@option("--device", metavar="NAME", help="[default: cuda if there is one]")
@option("--seed", type=int, metavar="N", help="For --draws.  [default: 0]")
@flags.together(flags.shards, flags.task, flags.overwrite, flags.storage, flags.quiet)
def teacher(dataset: str, output: str, **options: Any) -> None:
    """Copy windows or documents, with a teacher's output in each sample. A killed run goes on where it stopped.

    \b
    Example:
      wdsgen teacher data/web -o data/web-taught --model distilbert/distilgpt2 --top-k 64
    """
    _run(wdsgen.write_teacher, dataset, output, **options)


@click.command(short_help="Adopt WebDataset shards that another tool wrote.")
@click.argument("shards", metavar="SHARD...", nargs=-1, required=True, type=flags.LOCATION)
@option(
    "-o", "--output", type=flags.LOCATION, metavar="OUT", help="Copy the samples here. Needed for compressed shards."
)
@option("--split", metavar="NAME", help="Put all shards here.  [default: by each file's path, else train]")
@option("--language", metavar="NAME", help="The language of all shards.")
@flags.together(flags.shards, flags.parallel, flags.append, flags.overwrite, flags.storage, flags.quiet)
def index(shards: tuple[str, ...], output: str | None, **options: Any) -> None:
    """Give other tools' shards a length, exact splitting and resume. Uncompressed tars are indexed in place.

    \b
    Example:
      wdsgen index 'images/train-{000000..000146}.tar'
    """
    _run(wdsgen.index, shards, output, **options)


@click.command(short_help="Join the parts that --task wrote, or several datasets.")
@click.argument("parts", metavar="PART...", nargs=-1, required=True, type=flags.LOCATION)
@flags.together(flags.output, flags.append, flags.overwrite, flags.storage, flags.quiet)
def merge(parts: tuple[str, ...], output: str, quiet: bool, **options: Any) -> None:
    """Join the parts of a job, or datasets that were written alike. A missing task is an error.

    \b
    Example:
      wdsgen tokens corpus/ -o data/web --seq-len 1024 --tokenizer gpt2 --task $SLURM_ARRAY_TASK_ID/64
      wdsgen merge data/web -o data/web
    """
    summary = wdsgen.merge(parts, output, **options)
    if not flags.is_quiet(quiet):
        click.echo(summary)


COMMANDS = (tokens, docs, qa, teacher, index, merge)
