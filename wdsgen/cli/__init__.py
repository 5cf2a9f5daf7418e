"""The `wdsgen` command. It imports nothing heavy until a command runs."""

import atexit
import gc
import os
import sys
from typing import Any

import click

from wdsgen import __version__
from wdsgen.cli import flags, inspecting, writing
from wdsgen.inspection.terminal import printable
from wdsload.errors import WdsError


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WdsError as error:
            raise click.ClickException(printable(str(error))) from None
        except BrokenPipeError:  # As under `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(0)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="wdsgen")
@flags.quiet
def main(quiet: bool) -> None:
    """Pack text into WebDataset shards that wdsload reads exactly, resumably and fast.

    \b
    Example:
      wdsgen tokens corpus/ -o data/web --seq-len 1024 --tokenizer gpt2 --val-fraction 0.01
      wdsgen info data/web

    \b
    Shell completion (also zsh_source and fish_source):
      eval "$(_WDSGEN_COMPLETE=bash_source wdsgen)"
    """


for _command in (*writing.COMMANDS, *inspecting.COMMANDS):
    main.add_command(_command)


def run() -> None:
    """`main`, for a process that does nothing else."""
    gc.set_threshold(50_000)  # Imports, tokenizers and records make many objects, and hardly any cycles.
    if "teacher" not in sys.argv:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's would spin on every core as it is imported.
    has_succeeded = False

    @atexit.register  # Before any library's, so that it runs after them.
    def leave_at_once() -> None:
        """Freeing a tokenizer or a model piece by piece takes up to a second."""
        if has_succeeded:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(0)

    try:
        main(prog_name="wdsgen")
    except SystemExit as end:
        has_succeeded = not end.code
        raise
