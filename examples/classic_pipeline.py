"""The classic WebDataset pipeline on wdsgen's shards: stock stages, and three of wdsload's.

    python examples/classic_pipeline.py

`wdsload.load` does the same in one call, and can also resume and tell its length.
"""

import itertools
import random
import tempfile
from collections import Counter
from pathlib import Path

import webdataset as wds

import wdsgen
import wdsload

WORDS = {"en": "the cat sat on a warm mat all day", "de": "die Katze saß den ganzen Tag auf der Matte"}
WEIGHTS = {"en": 0.75, "de": 0.25}
STEPS = 50


def write_shards(folder):
    generator = random.Random(0)
    documents = [
        {"text": " ".join(generator.choices(words.split(), k=generator.randint(3, 20))), "language": language}
        for language, words in WORDS.items()
        for _ in range(2000)
    ]
    wdsgen.write_docs(documents, folder, tokenizer="bytes", language_field="language", shard_size="20KB")


def language_samples(shards, source_id):
    """One language, endlessly. Each rank and worker needs at least one shard."""
    return wds.DataPipeline(
        wds.SimpleShardList(shards),
        wds.split_by_node,
        wds.split_by_worker,
        wds.shuffle(100),
        wdsload.tarfile_to_samples(),  # In place of wds.tarfile_to_samples(), which cannot read .tar.zst.
        wds.shuffle(1000),
        wdsload.decode(),
        wds.map(lambda sample: {**sample, "source_id": source_id}),
    ).repeat()


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_shards(folder)
        languages = [
            language_samples(sorted(map(str, Path(folder).glob(f"train-{language}-*.tar.zst"))), source_id)
            for source_id, language in enumerate(WEIGHTS)
        ]
        pipeline = wds.DataPipeline(
            wds.RandomMix(languages, list(WEIGHTS.values())),
            wdsload.pad_collate(32, tensors="numpy"),  # Leave out `tensors` for torch.
        )
        rows = Counter()
        # Shards differ in size, so only a fixed number of steps keeps the ranks together.
        for batch in itertools.islice(pipeline, STEPS):
            rows.update(list(WEIGHTS)[source_id] for source_id in batch["source_id"])
        print({key: value.shape for key, value in batch.items()})
        for language in WEIGHTS:
            print(f"{language}: {rows[language]} rows")


if __name__ == "__main__":
    main()
