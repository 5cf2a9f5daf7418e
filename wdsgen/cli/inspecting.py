"""The commands that look at datasets."""

import json
import sys
from typing import Any

import click
from click import option

import wdsgen
from wdsgen.cli import flags
from wdsgen.inspection.terminal import printable, size_text

_dataset = click.argument("dataset", type=flags.LOCATION)


@click.command(short_help="Show what a dataset holds.")
@_dataset
@option("--alpha", type=float, metavar="A", help="Show each language's share and repeats in this mixture.")
@option("--json", "as_json", is_flag=True, help="Print JSON.")
@flags.storage
def info(dataset: str, alpha: float | None, as_json: bool, **options: Any) -> None:
    """Show a dataset's content, its sizes for each split and language, and its lengths.

    \b
    Example:
      wdsgen info data/faq --alpha 0.3
    """
    from wdsgen.inspection.describe import facts_of, info_text
    from wdsgen.inspection.opening import opened

    with opened(dataset, **options) as found:
        click.echo(json.dumps(facts_of(found, alpha), indent=2) if as_json else info_text(found, alpha))


@click.command(short_help="Check every byte of a dataset.")
@flags.together(_dataset, flags.storage, flags.quiet)
def verify(dataset: str, quiet: bool, **options: Any) -> None:
    """Check every file against its checksums, and name each one that is damaged or missing.

    \b
    Example:
      wdsgen verify s3://bucket/web
    """
    quiet = flags.is_quiet(quiet)
    total = wdsgen.verify(dataset, progress=not quiet, **options)
    if not quiet:
        click.echo(
            f"OK. Shards: {total['num_shards']:,}, samples: {total['num_samples']:,}, {size_text(total['size_bytes'])}"
        )


@click.command(short_help="Print samples as text.")
@_dataset
@option("-n", "n", type=click.IntRange(0), metavar="N", help="Stop after N samples.")
@option("--split", metavar="NAME", help="Only this split.")
@option("--language", metavar="NAME", help="Only this language.")
@flags.storage
def cat(dataset: str, **options: Any) -> None:
    """Print samples in stored order, decoded. On a terminal, control characters are spelled out.

    \b
    Example:
      wdsgen cat data/web -n 3 --split validation
    """
    for sample in wdsgen.cat(dataset, **options):
        heading = printable(" ".join(filter(None, sample[:3])))
        text = printable(sample.text) if sys.stdout.isatty() else sample.text
        click.echo(f"--- {heading}\n{text}".encode(errors="replace"))


@click.command(short_help="Write an HTML page about a dataset.")
@_dataset
@option("-o", "--output", required=True, type=flags.LOCATION, metavar="FILE", help="The page to write.")
@option("--alpha", type=float, metavar="A", help="Show this alpha too.")
@flags.together(flags.storage, flags.quiet)
def report(dataset: str, output: str, quiet: bool, **options: Any) -> None:
    """Write one self-contained page: sizes, lengths, the effect of alpha, teacher coverage and decoded samples.

    \b
    Example:
      wdsgen report data/faq -o report.html
    """
    wdsgen.report(dataset, output, **options)
    if not flags.is_quiet(quiet):
        click.echo(printable(f"Wrote {output}"))


COMMANDS = (info, verify, cat, report)
