"""Data-parallel training that can be killed, and resumed on any number of ranks with the same result.

wdsgen tokens corpus/ -o data/web --tokenizer bytes --seq-len 64 --val-fraction 0.05
torchrun --nproc-per-node 2 examples/train_ddp.py data/web
python examples/train_ddp.py data/web        # one process; it goes on from the same checkpoint
"""

import argparse
import contextlib
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from tiny_model import TinyTransformer
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import wdsload


def summed_loss(model, batch):
    """A sum, since the mean is NaN on a rank that has only a filler row."""
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["targets"].flatten(), reduction="sum")


def count_targets(batch):
    return (batch["targets"] != -100).sum()


def sum_over_ranks(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def train_step(model, optimizer, batches, world_size):
    """One update in which every target weighs the same, whichever rank and batch it is in."""
    num_targets = sum_over_ranks(sum(map(count_targets, batches)))
    for batch in batches:
        defers_sync = dist.is_initialized() and batch is not batches[-1]
        with model.no_sync() if defers_sync else contextlib.nullcontext():
            # DDP divides the gradients by the number of ranks.
            (summed_loss(model, batch) * world_size / num_targets).backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def validation_loss(model, loader):
    model.eval()
    sums = sum(torch.stack([summed_loss(model, batch).double(), count_targets(batch)]) for batch in loader)
    model.train()
    loss, num_targets = sum_over_ranks(sums).tolist()
    return loss / num_targets


def save(parts, path):
    """A job that is killed here leaves the previous checkpoint whole."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="windows with a train and a validation split")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"), help="resumed if it exists")
    parser.add_argument("--global-batch", type=int, default=24, help="rows in one forward pass, over all ranks")
    parser.add_argument("--accumulate", type=int, default=2, help="forward passes in one update")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=50, help="updates between checkpoints")
    args = parser.parse_args()

    device = None
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device else "gloo")
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    if args.global_batch % world_size:
        parser.error(f"--global-batch must be a multiple of the number of ranks, {world_size}.")

    train = wdsload.load(args.data, args.global_batch // world_size, device=device)
    validation = wdsload.load(args.data, args.global_batch // world_size, split="validation", device=device)
    torch.manual_seed(0)
    model = TinyTransformer(train.vocab_size, train.seq_len).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    parts = {"model": model, "optimizer": optimizer, "loader": train}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, map_location="cpu", weights_only=True).items():
            parts[name].load_state_dict(state)
    parallel = DistributedDataParallel(model) if dist.is_initialized() else model

    for epoch in range(train.epoch, args.epochs):
        loop = iter(train)
        while batches := list(itertools.islice(loop, args.accumulate)):
            train_step(parallel, optimizer, batches, world_size)
            # The loader's state is the same on every rank, so one copy serves any later number of ranks.
            if train.rank == 0 and train.step and train.step % (args.save_every * args.accumulate) == 0:
                save(parts, args.checkpoint)
        loss = validation_loss(model, validation)
        if train.rank == 0:
            save(parts, args.checkpoint)
            print(f"epoch {epoch}: validation loss {loss:.7f}", flush=True)

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
