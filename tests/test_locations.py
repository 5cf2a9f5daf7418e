"""The ways to name the inputs and outputs of wdsgen."""

import re
import socket
import struct

import fsspec
import numpy as np
import pytest
from corpora import counting_windows, stored_ids, write_jsonl
from fsspec.implementations.memory import MemoryFileSystem

import wdsgen
from wdsload import WdsError


class AccountFileSystem(MemoryFileSystem):
    """Like Azure's: a URL names the account, and the paths in the file system do not."""

    protocol = "account"
    root_marker = ""
    store = {}  # noqa: RUF012
    pseudo_dirs = [""]  # noqa: RUF012

    def __init__(self, account=None):
        if account != "mine":
            raise ValueError("no account")
        super().__init__()

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"account": re.search(r"@(\w+)|$", url)[1]}

    @classmethod
    def _strip_protocol(cls, path):
        return re.sub(r"@[^/]*", "", path.removeprefix("account://")).rstrip("/")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("", ["raw/a.txt", "raw/sub/b.txt", "top.txt"]),
        ("/raw/", ["raw/a.txt", "raw/sub/b.txt"]),
        ("/raw/a.txt", ["raw/a.txt"]),
        ("/*.txt", ["top.txt"]),
        ("/raw/**/*.txt", ["raw/a.txt", "raw/sub/b.txt"]),
        ("/r*/{a,sub/b}.txt", ["raw/a.txt", "raw/sub/b.txt"]),
    ],
)
def test_listed_files_keep_the_account_of_their_url(tmp_path, pattern, names):
    fsspec.register_implementation("account", AccountFileSystem)
    for name in ("raw/a.txt", "raw/sub/b.txt", "top.txt"):
        AccountFileSystem("mine").pipe_file(f"box/{name}", name.encode())
    wdsgen.write_docs(f"account://box@mine.example{pattern}", tmp_path / "out", tokenizer="bytes")
    assert [bytes(id_ for id_ in ids if id_ < 256).decode() for ids in stored_ids(tmp_path / "out")] == names


def test_a_local_name_that_starts_with_http_is_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "httpd-logs").mkdir()
    np.arange(5, dtype="<u2").tofile(folder / "why?.ds")
    (folder / "why?.ds.index").write_bytes(struct.pack("<2q", 2, 5))
    write_jsonl(folder / "%76al.jsonl", [{"ids": [7, 8]}])
    wdsgen.write_docs("httpd-logs", "out")
    assert stored_ids("out") == [[7, 8], [0, 1], [2, 3, 4]]


def test_braces_that_do_not_pair_up_are_part_of_a_name(tmp_path):
    with pytest.raises(WdsError, match=r"a\{b"):
        wdsgen.merge(tmp_path / "a{b", tmp_path / "out")
    wdsgen.merge(f"file://{counting_windows(tmp_path / 'a{b', 3)}", tmp_path / "out")
    assert len(stored_ids(tmp_path / "out")) == 3


@pytest.mark.parametrize("output", ["{home}/corpus/out", "file://{home}/corpus/out", "~/corpus/out"])
def test_an_output_among_the_inputs_is_not_read_however_it_is_named(tmp_path, monkeypatch, output):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_jsonl(tmp_path / "corpus/a.jsonl", [{"ids": [1, 2]}])
    write_jsonl(tmp_path / "corpus/out/b.jsonl", [{"ids": [3, 4]}])
    wdsgen.write_docs(tmp_path / "corpus", output.format(home=tmp_path))
    assert stored_ids(tmp_path / "corpus/out") == [[1, 2]]


@pytest.mark.parametrize(
    "command",
    [
        "docs URL/a.jsonl -o out",
        "index URL/a.tar -o out",
        "merge URL -o out",
        "teacher URL -o out --logits logits.npy",
        "report URL -o report.html",
        "info URL",
        "verify URL",
        "cat URL",
    ],
)
def test_every_command_takes_a_timeout(tmp_path, monkeypatch, cli, command):
    if command.startswith("teacher"):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        arguments = command.replace("URL", f"http://127.0.0.1:{silent.getsockname()[1]}").split()
        assert "the timeout of 0.1 s" in cli(*arguments, "--timeout", 0.1, code=1)
        assert "--timeout is 0.0" in cli(*arguments, "--timeout", 0, code=1)
