"""Training with Accelerate. The loader gives each rank its own part already, so it stays out of `prepare`.

wdsgen tokens corpus/ -o data/web --tokenizer bytes --seq-len 64
accelerate launch --num-processes 2 examples/train_accelerate.py data/web
accelerate launch --num-processes 2 examples/train_accelerate.py data/web --resume checkpoints/epoch-0-step-100
"""

import argparse
import contextlib
import itertools
from pathlib import Path

import torch
from accelerate import Accelerator
from tiny_model import TinyTransformer
from torch.nn import functional as F

import wdsload


def train_step(accelerator, model, optimizer, batches):
    """One update in which every target weighs the same, whichever rank and batch it is in."""
    num_targets = accelerator.reduce(sum((batch["targets"] != -100).sum() for batch in batches), "sum")
    for batch in batches:
        with contextlib.nullcontext() if batch is batches[-1] else accelerator.no_sync(model):
            loss = F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["targets"].flatten(), reduction="sum")
            # The ranks' gradients are averaged.
            accelerator.backward(loss * accelerator.num_processes / num_targets)
    optimizer.step()
    optimizer.zero_grad()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a dataset of windows")
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--resume", help="one of the folders in --output")
    parser.add_argument("--batch-size", type=int, default=12, help="rows for each rank in one forward pass")
    parser.add_argument("--accumulate", type=int, default=2, help="forward passes in one update")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=50, help="updates between checkpoints")
    args = parser.parse_args(arguments)

    accelerator = Accelerator()
    device = accelerator.device if accelerator.device.type != "cpu" else None
    loader = wdsload.load(args.data, args.batch_size, device=device)
    torch.manual_seed(0)
    model = TinyTransformer(loader.vocab_size, loader.seq_len)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
    accelerator.register_for_checkpointing(loader)
    if args.resume:
        accelerator.load_state(args.resume)

    for epoch in range(loader.epoch, args.epochs):
        loop = iter(loader)
        while batches := list(itertools.islice(loop, args.accumulate)):
            train_step(accelerator, model, optimizer, batches)
            if loader.step and loader.step % (args.save_every * args.accumulate) == 0:
                accelerator.save_state(args.output / f"epoch-{epoch}-step-{loader.step}")
        accelerator.print(f"epoch {epoch} is done")
    accelerator.save_state(args.output / "last")
    return accelerator


if __name__ == "__main__":
    main().end_training()
