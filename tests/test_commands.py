import html.parser
import json
import os
import subprocess
import sys

import pytest
from corpora import counting_windows, load, numbered_documents, numbered_pages

import wdsgen
import wdsload
from wdsgen.cli import main


@pytest.fixture
def faq(tmp_path):
    wdsgen.write_qa(numbered_pages({"de": 10, "en": 80}), tmp_path / "faq", tokenizer="bytes")
    return tmp_path / "faq"


def python(code, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment, check=False)


def test_info_shows_sizes_lengths_and_the_loaders_mixture(faq, cli):
    facts = json.loads(cli("info", faq, "--json", "--alpha", 0.3))
    assert facts["splits"]["train"]["languages"]["de"]["num_samples"] == 10
    assert sum(count for _, _, count in facts["lengths"]["pairs in a page"]["bins"]) == 90
    assert facts["mixture"] == load(faq, alpha=0.3).mixture
    assert facts["mixture"]["de"]["share"] == pytest.approx(1 / (1 + 8**0.3))
    text = cli("info", faq, "--alpha", 0.3)
    assert "34.891%" in text
    assert "Tokens in an answer" in text


def test_cat_decodes_text_and_shows_ids_without_a_tokenizer(tmp_path, cli):
    wdsgen.write_docs(["first ☃", "second"], tmp_path / "text", tokenizer="chars")
    assert cli("cat", tmp_path / "text").splitlines()[1::2] == ["first ☃<|end|>", "second<|end|>"]
    assert cli("cat", counting_windows(tmp_path / "ids", 5), "-n", 2).splitlines()[1::2] == ["0 1 2 3 4", "4 5 6 7 8"]


def test_verify_names_every_bad_file(tmp_path, cli):
    counting_windows(tmp_path, 400, shard_size=1)
    assert "OK" in cli("verify", tmp_path)
    (tmp_path / "train-000001.tar.zst").unlink()
    (tmp_path / "train-000003.tar.zst").write_bytes(b"")
    output = cli("verify", tmp_path, code=1)
    assert ["000000" in output, "000001" in output, "000003" in output] == [False, True, True]


def test_a_folder_that_is_no_dataset_gets_a_remedy(tmp_path, cli):
    assert "manifest.json does not exist" in cli("info", tmp_path, code=1)


def test_control_characters_in_names_never_reach_the_terminal(tmp_path, cli):
    (tmp_path / "a\x1b[2J.txt").write_text("some text")
    output = cli("docs", tmp_path, "-o", tmp_path / "out", "--tokenizer", "bytes")
    assert r"a\x1b[2J.txt" in output


def test_text_in_a_report_stays_text(tmp_path, cli):
    hostile = '</pre><script src="//x">alert(1)</script>{{ 7 * 7 }}'
    records = [{"text": hostile, "language": name} for name in ("<img src=x>", "en")]
    wdsgen.write_docs(records, tmp_path / "docs", tokenizer="bytes", language_field="language")
    cli("report", tmp_path / "docs", "-o", tmp_path / "report.html")
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    assert not tags & {"script", "img", "link", "a"}
    assert {f"{hostile}<|end|>", "<img src=x>", "The effect of alpha"} <= set(texts)


def test_stats_count_what_was_handed_out(tmp_path):
    records = numbered_documents({"de": 300, "en": 900})
    wdsgen.write_docs(records, tmp_path / "docs", language_field="language")
    loader = load(tmp_path / "docs", 2, max_length=20)
    slots = sum(batch["input_ids"].size for batch in loader)
    lengths, stats = [len(record["input_ids"]) - 1 for record in records], loader.stats
    assert (stats["steps"], stats["samples/de"], stats["samples/en"]) == (600, 300, 900)
    assert stats["tokens/de"] == sum(min(20, length) for length in lengths[:300])
    assert stats["tokens"] + stats["padding_tokens"] == slots
    assert stats["tokens_cut"] == sum(max(0, length - 20) for length in lengths)
    assert all(type(value) in (int, float) for value in stats.values())
    loader = load(counting_windows(tmp_path / "windows", 100))
    for step, _ in enumerate(loader, 1):
        assert (loader.stats["samples"], loader.stats["tokens"]) == (4 * step, 16 * step)


def test_each_commands_help_has_an_example_and_quiet_prints_nothing(tmp_path, cli, faq):
    assert all(f"  wdsgen {name} " in cli(name, "--help").partition("Example")[2] for name in main.commands)
    assert wdsload.__version__ in cli("--version")
    assert cli("--quiet", "verify", faq) == cli("merge", faq, "-o", tmp_path / "copy", "-q") == ""


def test_help_imports_nothing_heavy_and_the_shell_can_complete():
    code = "import sys\nfrom wdsgen.cli import main\nmain(['--help'], standalone_mode=False)\nprint(*sys.modules)"
    assert not {"torch", "webdataset", "numpy"} & set(python(code).stdout.split())
    code = "from wdsgen.cli import main\nmain(prog_name='wdsgen')"
    found = python(code, _WDSGEN_COMPLETE="bash_complete", COMP_WORDS="wdsgen tokens --seq", COMP_CWORD="2")
    assert found.stdout.strip() == "plain,--seq-len"


def test_the_quick_exit_keeps_the_output_the_status_and_exit_handlers(faq, tmp_path):
    code = (
        "import atexit, wdsgen.cli\n"
        "wdsgen.cli.main.result_callback()(lambda *_, **__: atexit.register(print, 'handled'))\n"
        "wdsgen.cli.run()"
    )
    good, bad = (
        subprocess.run([sys.executable, "-c", code, "verify", path], capture_output=True, text=True, check=False)
        for path in (faq, tmp_path)
    )
    assert (good.returncode, good.stdout[:3], good.stdout[-8:]) == (0, "OK.", "handled\n")
    assert (bad.returncode, bad.stderr[:6]) == (1, "Error:")


def test_without_torch_the_error_is_one_line_with_the_remedy(faq, monkeypatch):
    load(faq)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(wdsload.MissingExtraError, match=r'^[^\n]*pip install "\.\[torch\]"[^\n]*$'):
        wdsload.load(faq, 4)
