"""Runs the `python` and `bash` blocks of the manual, each page from the top in a folder of its own."""

import dataclasses
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from corpora import GPT2, hub_tokenizer, numbered_pages, real_texts, write_jsonl

import wdsgen
from wdsgen.cli import main
from wdsload.options import Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^(<!-- no-run -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    found = _BLOCK.findall(page.read_text("utf-8"))
    return [(language, code) for no_run, language, code in found if language in ("python", "bash") and not no_run]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    root, texts = tmp_path_factory.mktemp("manual"), [text[:2000] for text in real_texts()]
    corpus = write_jsonl(root / "corpus.jsonl", [{"text": text} for text in texts])
    faq = write_jsonl(root / "faq.jsonl", numbered_pages({"de": 20, "en": 60}))
    write_jsonl(root / "sft.jsonl", [{"prompt": "Say hello. ", "response": "Hello."}])
    (root / "input.txt").write_text("".join(texts), "utf-8")
    for name in ("train.bin", "val.bin"):
        np.frombuffer(texts[0].encode(), np.uint8).astype(np.uint16).tofile(root / name)
    wdsgen.write_tokens(corpus, root / "data/web", seq_len=64, tokenizer="bytes", val_fraction=0.1)
    wdsgen.write_docs(corpus, root / "data/docs", tokenizer="bytes")
    wdsgen.write_qa(faq, root / "data/faq", tokenizer="bytes")
    return root


# The page on frameworks is run by the tests of each adapter.
@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p) and p.stem != "frameworks"], ids=lambda p: p.stem)
def test_the_code_of_a_page_runs(page, workspace, tmp_path, monkeypatch, cli):
    pytest.importorskip("torch")
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "work"))
    names = {"__name__": "__main__"}
    for language, code in blocks_of(page):
        if "gpt2" in code:
            hub_tokenizer(GPT2)
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            assert program == "wdsgen"
            cli(*arguments)
    assert len(names) > 2


def test_the_reference_names_every_flag_and_option():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    flags = {name for command in main.commands.values() for option in command.params for name in option.opts}
    assert [flag for flag in flags if flag.startswith("--") and not re.search(rf"{flag}\b", text)] == []
    assert [option.name for option in dataclasses.fields(Options) if f"`{option.name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", _BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
