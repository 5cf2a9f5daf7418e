"""A multilingual FAQ retriever with in-batch negatives, and its MRR within pages for each language.

    wdsgen qa mfaq/data -o data/faq --tokenizer FacebookAI/xlm-roberta-base --max-length 128
    python examples/bi_encoder.py data/faq

The dataset needs a validation split. The encoder is a bag of embeddings, so that it trains on a CPU.
"""

import argparse
from collections import defaultdict

import torch
import torch.nn.functional as F

import wdsload


class Encoder(torch.nn.Module):
    def __init__(self, vocab_size, width=64):
        super().__init__()
        self.embeddings = torch.nn.EmbeddingBag(vocab_size, width, mode="sum", sparse=True)
        torch.nn.init.normal_(self.embeddings.weight, std=0.05)

    def forward(self, batch, side):
        mask = batch[f"{side}_attention_mask"].float()
        return F.normalize(self.embeddings(batch[f"{side}_input_ids"], per_sample_weights=mask), dim=-1)

    def scores(self, batch):
        """[questions, answers]"""
        return self(batch, "question") @ self(batch, "answer").T


@torch.no_grad()
def mrr_by_language(model, loader):
    """Each question ranks the answers of its own page, which an unshuffled loader keeps in one batch."""
    reciprocals = defaultdict(list)
    for batch in loader:
        scores, answers = model.scores(batch), batch["answer_input_ids"]
        is_rival = (batch["page_id"][:, None] == batch["page_id"]) & (answers[:, None] != answers).any(-1)
        ranks = 1 + (is_rival & (scores >= scores.diag()[:, None])).sum(-1)
        for source, rank in zip(batch["source_id"].tolist(), ranks.tolist(), strict=True):
            reciprocals[loader.sources[source]].append(1 / rank)
    return {language: sum(values) / len(values) for language, values in reciprocals.items()}


def report(step, mrr):
    languages = "  ".join(f"{language} {value:.3f}" for language, value in mrr.items())
    print(f"step {step:5}  MRR {sum(mrr.values()) / len(mrr):.3f}  {languages}")


def main(data, batch_size, epochs, steps_per_epoch):
    # One language fills a step, or a negative could be told from its language alone.
    train = wdsload.load(data, batch_size, alpha=0.3, monolingual=True, steps_per_epoch=steps_per_epoch)
    validation = wdsload.load(data, 512, split="validation")
    torch.manual_seed(0)
    model = Encoder(train.vocab_size)
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.01)
    report(0, mrr_by_language(model, validation))
    for _ in range(epochs):
        for batch in train:
            scores = model.scores(batch)
            loss = F.cross_entropy(5 * scores, torch.arange(len(scores)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        report(train.stats["steps"], mrr_by_language(model, validation))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--steps-per-epoch", type=int, default=200)
    main(**vars(parser.parse_args()))
