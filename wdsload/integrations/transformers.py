"""A Transformers `Trainer` that takes our loaders as its datasets."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from wdsload.errors import OptionError, StateError
from wdsload.extras import require
from wdsload.format.tokenizer import IGNORE_INDEX
from wdsload.loader import Loader

torch, transformers, _ = (
    require(name, "transformers", "wdsload.integrations.transformers")
    for name in ("torch", "transformers", "accelerate")
)

STATE_FILE = "loader_state.json"


class Trainer(transformers.Trainer):  # type: ignore[misc, name-defined]
    """A loader is used as it is: not batched, collated or split again. Any other dataset gets the stock treatment."""

    _restored: Mapping[str, Any] | None = None
    _allow_changes: Collection[str] = ()
    _evaluated: list[Any] | None = None
    """While a loader is evaluated: each batch's summed loss, targets and rows."""

    def train(
        self, resume_from_checkpoint: Any = None, *args: Any, allow_changes: Collection[str] = (), **kwargs: Any
    ) -> Any:
        """The stock `train`. `allow_changes` is that of `Loader.load_state_dict`."""
        folder = resume_from_checkpoint
        if folder is True:
            folder = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
        self._restored, self._allow_changes = None, allow_changes
        if folder and isinstance(self.train_dataset, Loader) and not self.args.ignore_data_skip:
            self._restored = self._read_state(Path(folder) / STATE_FILE)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        _check_batched(loader)
        if loader.world_size > self.args.world_size:
            raise OptionError(
                f"The loader reads one of {loader.world_size} parts, and Trainer runs {self.args.world_size} processes,"
                " so data would be left out. Fix the loader's world_size or, under torchrun on CPUs, set use_cpu=True."
            )
        if self.args.auto_find_batch_size:
            raise OptionError("auto_find_batch_size cannot change a loader's batch_size. Leave it out.")
        is_one_epoch = self.args.max_steps < 0 and self.args.num_train_epochs <= 1
        if loader.options.max_tokens and loader.options.epochs and not (is_one_epoch or loader.options.steps_per_epoch):
            raise _uneven_epochs()
        batches = _TrainingBatches(loader)
        if self._restored:
            loader.load_state_dict(self._restored, self._allow_changes)
            self._restored = None
        return batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A restored loader is in its place already, so nothing is skipped."""
        if isinstance(dataloader, _TrainingBatches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return chosen if isinstance(chosen, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return test_dataset if isinstance(test_dataset, Loader) else super().get_test_dataloader(test_dataset)

    def get_total_train_batch_size(self, args: Any) -> Any:
        rows = self._rows_per_update() if isinstance(self.train_dataset, Loader) else None
        return rows or super().get_total_train_batch_size(args)

    def num_examples(self, dataloader: Any) -> Any:
        loader = dataloader.loader if isinstance(dataloader, _TrainingBatches) else dataloader
        if isinstance(loader, Loader) and loader.options.batch_size:
            return len(dataloader) * loader.options.batch_size * loader.world_size
        return super().num_examples(dataloader)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if "targets" in inputs and "labels" not in inputs and "labels" in self.label_names:
            raise OptionError('The model takes labels, and the batch has targets. Pass layout="hf" to wdsload.load.')
        return super().compute_loss(model, inputs, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, description: str, **kwargs: Any) -> Any:
        """The stock loss is a mean of the batches' means. This one weighs every target the same."""
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, description, **kwargs)
        _check_batched(dataloader)
        if dataloader.options.epochs is None:
            raise OptionError("An evaluation of a loader with epochs=None would never end. Leave out epochs.")
        if self.args.batch_eval_metrics:
            raise OptionError("batch_eval_metrics needs Accelerate's own data loaders. Leave it out.")
        was_averaged, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        self._evaluated, self.gather_function = [], self._gather_uneven
        try:
            output = super().evaluation_loop(dataloader, description, **kwargs)
            sums = self.accelerator.gather(torch.stack(self._evaluated)).cpu().double().sum(0)
        finally:
            self._evaluated, self.gather_function = None, self.accelerator.gather_for_metrics
            self.args.average_tokens_across_devices = was_averaged
        loss, num_targets, num_rows = sums.tolist()
        if num_targets and (name := f"{kwargs.get('metric_key_prefix', 'eval')}_loss") in output.metrics:
            output.metrics[name] = loss / num_targets
        return output._replace(num_samples=int(num_rows))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluated is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        is_real = _real_rows(inputs)
        targets = inputs["labels"][:, 1:] if "labels" in inputs else inputs.get("targets")
        count = int((is_real if targets is None else targets != IGNORE_INDEX).sum())
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        # The mean of no targets is NaN.
        total = loss.item() * count if count and loss is not None else 0.0
        self._evaluated.append(torch.tensor([total, count, int(is_real.sum())], device=self.args.device))
        if "input_ids" in inputs:
            inputs["input_ids"] = _select(inputs["input_ids"], is_real)  # `include_for_metrics` reads it after us.
        return loss, _select(logits, is_real), _select(labels, is_real)

    def _gather_uneven(self, value: Any) -> Any:
        """The ranks' batches may differ in rows, which the stock gather does not allow."""
        if isinstance(value, (list, tuple)):
            return type(value)(map(self._gather_uneven, value))
        sizes = self.accelerator.gather(torch.tensor([len(value)], device=value.device)).tolist()
        padded = torch.cat([value, value.new_zeros(max(sizes) - len(value), *value.shape[1:])])
        parts = self.accelerator.gather(padded).chunk(len(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=False)])

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        # First, since the stock method ends by uploading the folder and deleting older ones.
        if isinstance(self.train_dataset, Loader) and self.args.should_save:
            name = f"{transformers.trainer_utils.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial=trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            saved = {"loader": self.train_dataset.state_dict(), "rows_per_update": self._rows_per_update()}
            (folder / STATE_FILE).write_text(json.dumps(saved), "utf-8")
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _read_state(self, path: Path) -> Mapping[str, Any]:
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise StateError(f"Transformers {transformers.__version__} would skip batches on a resume. Upgrade it.")
        if not path.is_file():
            raise StateError(f"{path} is missing. To start the data from its beginning, set ignore_data_skip=True.")
        saved = json.loads(path.read_text("utf-8"))
        if saved["rows_per_update"] != self._rows_per_update() and self.train_dataset.options.epochs is not None:
            raise StateError(
                f"{path.parent} was saved at {saved['rows_per_update']} rows for each update, and this run has"
                f" {self._rows_per_update()}, so Trainer would miscount the epoch. Keep the product of batch_size,"
                " ranks and gradient_accumulation_steps, or use epochs=None with max_steps."
            )
        state: Mapping[str, Any] = saved["loader"]
        return state

    def _rows_per_update(self) -> int | None:
        loader: Loader = self.train_dataset
        accumulated: int = self.args.gradient_accumulation_steps
        return loader.options.batch_size and loader.options.batch_size * loader.world_size * accumulated


class _TrainingBatches:
    """It hides `set_epoch`: Trainer's epochs are loops, and an endless loader would be sent back to its start."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        # Before a restore, after which `len` counts the steps behind in the old run's batches.
        self._length = None if loader.options.epochs is None else len(loader)

    def __len__(self) -> int:
        return len(self.loader) if self._length is None else self._length

    def __iter__(self) -> Iterator[Any]:
        if self._length is not None and not self.loader.step and len(self.loader) != self._length:
            raise _uneven_epochs()
        return iter(self.loader)


def _uneven_epochs() -> OptionError:
    return OptionError(
        "This loader's epochs differ in steps, and Trainer would cut them all to the first one's."
        " Pass epochs=None to wdsload.load, and set max_steps."
    )


def _check_batched(loader: Loader) -> None:
    if not loader.options.batched or loader.options.tensors != "torch":
        raise OptionError('Trainer takes the loader\'s batches as they are. Give it a batch_size and tensors="torch".')


def _real_rows(batch: Mapping[str, Any]) -> Any:
    """False for filler rows."""
    if "sample_mask" in batch:
        return batch["sample_mask"]
    if "attention_mask" in batch:
        return batch["attention_mask"].any(1)
    if "labels" in batch:
        return (batch["labels"] != IGNORE_INDEX).any(1)
    return torch.ones(transformers.trainer_pt_utils.find_batch_size(batch), dtype=torch.bool)


def _select(value: Any, is_real: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_select(item, is_real) for item in value)
    has_rows = torch.is_tensor(value) and value.shape[:1] == is_real.shape
    return value[is_real.to(value.device)] if has_rows else value
