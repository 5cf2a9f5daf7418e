"""Distil a small student from stored teacher output, beside the same student trained on plain labels.

wdsgen tokens book.txt -o data/book --seq-len 64 --tokenizer distilbert/distilgpt2 --val-fraction 0.1
wdsgen teacher data/book -o data/book-taught --model distilbert/distilgpt2
python examples/distil.py data/book-taught
"""

import argparse

import torch
import torch.nn.functional as F
from demo import mean_loss
from tiny_model import TinyTransformer

import wdsload


def train(data, batch_size, epochs, temperature, teacher_weight):
    loader = wdsload.load(data, batch_size, teacher=teacher_weight > 0)
    validation = wdsload.load(data, batch_size, split="validation", teacher=False)
    torch.manual_seed(0)
    model = TinyTransformer(loader.vocab_size, loader.seq_len)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for batch in loader:
            logits = model(batch["input_ids"])
            loss = (1 - teacher_weight) * F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
            if teacher_weight:
                # The square keeps the gradient's size the same at any temperature.
                loss = loss + teacher_weight * temperature**2 * wdsload.distillation_loss(logits, batch, temperature)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield mean_loss(model, validation)


def main(teacher_weight, **settings):
    for name, weight in (("plain labels", 0.0), ("distilled", teacher_weight)):
        losses = " ".join(f"{loss:.3f}" for loss in train(teacher_weight=weight, **settings))
        print(f"{name:13} validation loss after each epoch: {losses}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--teacher-weight", type=float, default=0.5)
    main(**vars(parser.parse_args()))
