import os

import pytest
from click.testing import CliRunner

import wdsgen.output.shards
from wdsgen.cli import main

_LAUNCHER_PREFIXES = ("SLURM_", "AWS_")
_LAUNCHER_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    """No test may see a launcher's variables or real cloud credentials."""
    for name in os.environ:
        if name in _LAUNCHER_NAMES or (name.startswith(_LAUNCHER_PREFIXES) and name != "AWS_CA_BUNDLE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def no_outside_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of a few samples, so that tiny datasets have many blocks and lanes."""
    monkeypatch.setattr(wdsgen.output.shards, "BLOCK_BYTES", 6 << 10)


@pytest.fixture
def cli():
    """Runs a wdsgen command and returns its output. Any traceback, or another exit code than `code`, fails the test."""

    def run(*arguments, code=0, stdin=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run
