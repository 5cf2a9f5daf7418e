"""Run as a script, this file is the program of the two-process job."""

import importlib
import json
import os
from pathlib import Path

import pytest
from corpora import numbered_documents, stored_ids
from jobs import run_manual_section, run_ranks

import wdsgen
import wdsload

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
torch = importlib.import_module("torch")
Trainer = importlib.import_module("wdsload.integrations.transformers").Trainer
pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SETTINGS = {
    "use_cpu": True,
    "disable_tqdm": True,
    "optim": "sgd",
    "learning_rate": 0.5,
    "num_train_epochs": 2,
    "gradient_accumulation_steps": 2,
    "save_strategy": "no",
}


class Recorder(Trainer):
    """Notes the number of each document that it trains on."""

    seen = ()

    def training_step(self, model, inputs, *args):
        self.seen = [*self.seen, [first for first in inputs["labels"][:, 0].tolist() if first != -100]]
        return super().training_step(model, inputs, *args)


def load(folder, batch_size=4, **options):
    return wdsload.load(Path(folder) / "data", batch_size, **{"layout": "hf", "pad_id": 0, **options})


def make(folder, loader=None, kind=Recorder, **settings):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **SIZES))
    arguments = transformers.TrainingArguments(Path(folder) / "out", **SETTINGS | settings)
    return kind(model, arguments, train_dataset=loader or load(folder))


def trained(folder, loader=None, step=None, **settings):
    trainer = make(folder, loader, **settings)
    trainer.train(step and str(Path(folder) / "out" / f"checkpoint-{step}"))
    return trainer


def weights(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()


def joined(batches):
    return [row for batch in batches for row in batch]


def plain_loss(model, folder, split):
    documents = [torch.tensor(ids) for ids in stored_ids(folder / "data", split)]
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in documents])
    return torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in documents])).item()


@pytest.fixture
def folder(tmp_path):
    """At 4 rows a step, an epoch is 5 steps: two updates of two, and one of one."""
    sizes = {"train": 19, "validation": 7, "test": 1}
    wdsgen.write_docs({split: numbered_documents({"en": size}) for split, size in sizes.items()}, tmp_path / "data")
    return tmp_path


@pytest.mark.parametrize(
    ("options", "settings", "behind"),
    [({}, {}, [2, 4, 5, 7, 9]), ({"epochs": None}, {"max_steps": 6}, [2, 4, 6, 8, 10])],
    ids=["epochs", "endless"],
)
def test_every_checkpoint_resumes_exactly(folder, options, settings, behind):
    whole = trained(folder, load(folder, **options), save_strategy="steps", save_steps=1, **settings)
    assert sorted(joined(whole.seen[:4])) == sorted(set(joined(whole.seen[:4])))
    assert set(joined(whole.seen[:5])) == set(range(1, 20))
    for step, batches in enumerate(behind, 1):
        resumed = trained(folder, load(folder, **options), step, **settings)
        assert resumed.seen == whole.seen[batches:]
        assert weights(resumed) == weights(whole)


def test_a_resume_is_exact_with_dropout_and_evaluations_between_updates(folder):
    def run(checkpoint=None):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, attention_dropout=0.5, **SIZES))
        every_update = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
        arguments = transformers.TrainingArguments(folder / "out", **SETTINGS | every_update)
        trainer = Trainer(model, arguments, train_dataset=load(folder), eval_dataset=load(folder, split="validation"))
        trainer.train(checkpoint)
        return weights(trainer), [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]

    whole = run()
    assert len(whole[1]) == 6
    assert run(str(folder / "out" / "checkpoint-2")) == run(str(folder / "out" / "checkpoint-3")) == whole


def test_compute_metrics_sees_each_row_once_and_no_filler(folder):
    trainer = make(folder, include_for_metrics=["inputs"])
    trainer.compute_metrics = lambda found: {
        "rows": [found.inputs[:, 0].tolist(), found.label_ids[:, 0].tolist(), len(found.predictions)]
    }
    metrics = trainer.evaluate(load(folder, split="validation", last_batch="pad"))
    assert metrics["eval_rows"] == [list(range(1, 8)), list(range(1, 8)), 7]


def test_the_last_checkpoint_of_an_epoch_is_found_and_starts_the_next(folder):
    trained(folder, num_train_epochs=1, save_strategy="epoch")
    resumed = make(folder)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.seen == trained(folder).seen[5:]


def test_a_resume_may_trade_batch_size_for_accumulation_and_not_change_their_product(folder):
    whole = trained(folder, save_strategy="steps", save_steps=1)
    resumed = trained(folder, load(folder, 1), 1, gradient_accumulation_steps=8)
    assert weights(resumed) == pytest.approx(weights(whole), abs=1e-6)
    with pytest.raises(wdsload.StateError, match="8 rows for each update, and this run has 4"):
        trained(folder, load(folder, 2), 1)


def test_a_checkpoint_with_no_loader_state_is_refused_unless_the_data_is_to_restart(folder):
    whole = trained(folder, save_strategy="steps", save_steps=1)
    (folder / "out" / "checkpoint-1" / "loader_state.json").unlink()
    with pytest.raises(wdsload.StateError, match="ignore_data_skip"):
        trained(folder, step=1)
    assert trained(folder, step=1, ignore_data_skip=True).seen[0] == whole.seen[0]


@pytest.mark.parametrize("options", [{}, {"last_batch": "pad"}, {"extra_keys": ["position_ids"]}], ids=str)
def test_the_evaluation_loss_is_the_mean_over_all_targets(folder, options):
    trainer = trained(folder)
    splits = ("validation", "test")
    trainer.eval_dataset = {split: load(folder, 3, split=split, **options) for split in splits}
    metrics = trainer.evaluate()
    for split in splits:
        assert metrics[f"eval_{split}_loss"] == pytest.approx(plain_loss(trainer.model, folder, split), abs=1e-5)
    assert trainer.predict(trainer.eval_dataset["validation"]).predictions.shape[0] == 7


@pytest.mark.parametrize(
    ("options", "settings", "remedy"),
    [
        ({"layout": "shifted"}, {}, 'layout="hf"'),
        ({"batch_size": None}, {}, "batch_size"),
        ({"batch_size": None, "max_tokens": 64}, {}, "epochs=None"),
        ({"rank": 0, "world_size": 2}, {}, "one of 2 parts"),
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size"),
    ],
)
def test_what_cannot_work_is_refused_with_its_remedy(folder, options, settings, remedy):
    with pytest.raises(wdsload.OptionError, match=remedy):
        trained(folder, load(folder, **options), kind=Trainer, **settings)


def test_two_processes_read_each_sample_once_resume_exactly_and_agree_with_one(folder):
    run_ranks(2, __file__, cwd=folder)
    reports = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    steps = [first + second for first, second in zip(*(report["whole"] for report in reports), strict=True)]
    assert sorted(joined(steps[:5])) == sorted(joined(steps[5:])) == list(range(1, 20))
    alone = trained(folder)
    assert weights(trained(folder, step=1)) == pytest.approx(weights(alone), abs=1e-6)
    for report in reports:
        assert report["resumed"] == report["whole"][2:]
        assert report["weights"][0] == report["weights"][1] == pytest.approx(weights(alone), abs=1e-6)
        for split, size in (("validation", 7), ("test", 1)):
            assert report[split]["loss"] == pytest.approx(plain_loss(alone.model, folder, split), abs=1e-5)
            assert report[split]["rows"] == list(range(1, 1 + size))
        assert len(report["refusals"]) == 2
        assert all("would split it again" in message for message in report["refusals"])


def test_the_manual_trains(tmp_path, monkeypatch):
    assert run_manual_section("Transformers", tmp_path, monkeypatch)["metrics"]["eval_loss"] < 4.5


def report():
    whole = trained(".", load(".", 2), save_strategy="steps", save_steps=1)
    resumed = trained(".", load(".", 2), 1)
    found = {"whole": whole.seen, "resumed": resumed.seen, "weights": [weights(whole), weights(resumed)]}
    for split in ("validation", "test"):
        output = whole.predict(load(".", 2, split=split))
        found[split] = {"loss": output.metrics["test_loss"], "rows": output.label_ids[:, 0].tolist()}
    found["refusals"] = []
    for dispatches in (True, False):
        config = {"dispatch_batches": dispatches}
        with pytest.raises(wdsload.OptionError) as caught:
            trained(".", load(".", None), kind=transformers.Trainer, accelerator_config=config)
        found["refusals"].append(str(caught.value))
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    report()
