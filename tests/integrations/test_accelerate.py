"""Run as a script, this file is the program of the two-process job."""

import importlib
import itertools
import json
from pathlib import Path

import pytest
from corpora import counting_windows
from jobs import run_manual_section, run_ranks

import wdsload

pytestmark = pytest.mark.slow


accelerate = pytest.importorskip("accelerate")
torch = importlib.import_module("torch")

# For each rank: dispatch_batches, and how workers start. A dispatcher reads only the workers of rank 0.
WRAPPINGS = [list(itertools.product((True, False), contexts)) for contexts in ((None, "fork", "spawn"), (None,))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    counting_windows(folder / "data", 27, vocab_size=128)
    run_ranks(2, __file__, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def reports(folder):
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


def test_the_example_reads_each_sample_once_in_each_epoch(reports):
    epochs = [[row for report in reports for batch in report["whole"][at : at + 7] for row in batch] for at in (0, 7)]
    assert [len(report["whole"]) for report in reports] == [14, 14]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(0, 108, 4))
    assert epochs[0] != epochs[1]


def test_the_example_resumes_exactly_in_mid_epoch(folder, reports):
    for report in reports:
        assert report["resumed"] == report["whole"][4:]
    first, whole, resumed = (
        (folder / name / "model.safetensors").read_bytes()
        for name in ("whole/epoch-0-step-4", "whole/last", "resumed/last")
    )
    assert first != whole == resumed


def test_a_prepared_dataloader_raises_with_and_without_workers(reports):
    for report, wrappings in zip(reports, WRAPPINGS, strict=True):
        for (dispatches, _), message in zip(wrappings, report["refusals"], strict=True):
            assert f"{'DataLoaderDispatcher' if dispatches else 'IterableDatasetShard'} would split it" in message


def test_the_loader_itself_passes_through_prepare_unsplit(reports):
    assert sorted(row for report in reports for row in report["prepared"]) == list(range(0, 108, 4))


def test_the_manual_trains(tmp_path, monkeypatch):
    variables = run_manual_section("Accelerate", tmp_path, monkeypatch)
    assert variables["loss"] < 4.5
    variables["loader"].set_epoch(0)
    variables["accelerator"].load_state("checkpoint")
    assert variables["loader"].epoch == 2


def refusal(dispatches, context):
    configuration = accelerate.DataLoaderConfiguration(dispatch_batches=dispatches)
    workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    wrapped = torch.utils.data.DataLoader(wdsload.load("data", None), batch_size=2, **workers)
    with pytest.raises(wdsload.OptionError) as caught:
        list(accelerate.Accelerator(dataloader_config=configuration).prepare(wrapped))
    return str(caught.value)


def report():
    import train_accelerate

    found, train_step = {"whole": [], "resumed": []}, train_accelerate.train_step
    for name, extra in (("whole", []), ("resumed", ["--resume=whole/epoch-0-step-4"])):

        def noting(*arguments, seen=found[name]):
            seen += [batch["input_ids"][:, 0].tolist() for batch in arguments[-1]]
            train_step(*arguments)

        train_accelerate.train_step = noting
        accelerator = train_accelerate.main(["data", f"--output={name}", "--batch-size=2", "--save-every=2", *extra])
        accelerator.wait_for_everyone()
    prepared = accelerator.prepare(wdsload.load("data", 2))
    found["prepared"] = [row for batch in prepared for row in batch["input_ids"][:, 0].tolist()]
    found["refusals"] = list(itertools.starmap(refusal, WRAPPINGS[accelerator.process_index]))
    Path(f"rank-{accelerator.process_index}.json").write_text(json.dumps(found))
    accelerator.end_training()


if __name__ == "__main__":
    report()
