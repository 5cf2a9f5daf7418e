"""Text to shards to a trained model, with no download: the text is Python's own language reference."""

import argparse
import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from tiny_model import TinyTransformer

import wdsgen
import wdsload

SEQ_LEN = 64


@torch.no_grad()
def mean_loss(model, loader):
    total = count = 0
    for batch in loader:
        total += F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["targets"].flatten(), reduction="sum")
        count += (batch["targets"] != -100).sum()
    return (total / count).item()


def main(output, steps):
    text = "\n".join(topics[name] for name in sorted(topics))
    print(wdsgen.write_tokens([text], output, seq_len=SEQ_LEN, tokenizer="chars", val_fraction=0.05, overwrite=True))

    train = wdsload.load(output, batch_size=32, steps_per_epoch=100)
    validation = wdsload.load(output, batch_size=128, split="validation")
    torch.manual_seed(0)
    model = TinyTransformer(train.vocab_size, SEQ_LEN)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    print(f"\nstep    0  validation loss {mean_loss(model, validation):.3f}")
    for _ in range(math.ceil(steps / len(train))):
        for batch in train:
            loss = F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["targets"].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"step {train.stats['steps']:4}  validation loss {mean_loss(model, validation):.3f}")

    ids = train.tokenizer.encode("The ")
    with torch.no_grad():
        for _ in range(200):
            logits = model(torch.tensor([ids[-SEQ_LEN:]]))[0, -1]
            ids.append(torch.multinomial((logits / 0.6).softmax(-1), 1).item())
    print(f"\nThe model writes:\n{train.tokenizer.decode(ids)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="data/demo")
    parser.add_argument("--steps", type=int, default=800)
    main(**vars(parser.parse_args()))
