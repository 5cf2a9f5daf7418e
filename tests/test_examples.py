import importlib
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from corpora import real_texts

import wdsgen

ROOT = Path(__file__).parents[1]


@pytest.fixture
def example(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def test_the_demos_loss_clearly_falls(example, tmp_path, capsys):
    example("demo").main(tmp_path, steps=100)
    before, after = map(float, re.findall(r"validation loss (\S+)", capsys.readouterr().out))
    assert after < before - 1.5


def test_the_bi_encoders_mrr_rises_in_each_language(example, tmp_path, capsys):
    generator = random.Random(0)
    pages = [
        {
            "language": language,
            "id": number,
            "qa_pairs": [
                {"question": letter * 3, "answer": f"{letter.upper()}!"} for letter in generator.sample(letters, 4)
            ],
        }
        for language, letters, count in (("en", "abcdefghij", 200), ("ru", "абвгдежзик", 60))
        for number in range(count)
    ]
    wdsgen.write_qa(pages, tmp_path, tokenizer="chars", val_fraction=0.3)
    example("bi_encoder").main(tmp_path, batch_size=16, epochs=1, steps_per_epoch=60)
    before, after = (list(map(float, re.findall(r"\d\.\d+", line))) for line in capsys.readouterr().out.splitlines())
    assert len(after) == 3
    assert max(before) < 0.8 < 0.95 < min(after)


def test_both_students_of_the_distillation_example_learn(example, tmp_path, capsys):
    text, distil = real_texts()[1], example("distil")
    ids, counts = np.frombuffer(text.encode(), np.uint8), np.full((256, 256), 0.01, np.float32)
    np.add.at(counts, (ids[:-1], ids[1:]), 1)
    wdsgen.write_tokens([text], tmp_path / "text", seq_len=32, tokenizer="bytes", val_fraction=0.1)
    wdsgen.write_teacher(tmp_path / "text", tmp_path / "taught", model=lambda ids: np.log(counts)[ids.numpy()])
    distil.main(data=tmp_path / "taught", batch_size=16, epochs=2, temperature=2.0, teacher_weight=0.5)
    plain, distilled = (list(map(float, re.findall(r"\d\.\d+", line))) for line in capsys.readouterr().out.splitlines())
    assert plain != distilled
    assert all(second < first < np.log(256) for first, second in (plain, distilled))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_the_main_job_runs(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", requirement)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", "--no-compile", requirement)
    (tmp_path / "book.txt").write_text("abcdefghi")
    run("env/bin/wdsgen", "tokens", "book.txt", "-o", "book", "--seq-len", "4", "--tokenizer", "chars")
    run("env/bin/wdsgen", "report", "book", "-o", "report.html")
    code = (
        "import wdsload; print(wdsload.load('book', 2, shuffle=False, tensors='numpy').batch_at(0)['targets'].tolist())"
    )
    assert run("env/bin/python", "-c", code).strip() == "[[1, 2, 3, 4], [5, 6, 7, 8]]"
    assert len(list(tmp_path.glob("env/lib/*/site-packages/wds*/py.typed"))) == 2
