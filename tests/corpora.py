"""Data for the tests, and plain ways to read it back that share no code with the loader."""

import functools
import io
import json
import random
import tarfile
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import msgpack
import numpy as np
import pytest
import zstandard

import wdsgen
import wdsload
from wdsgen.tokenizing.definition import find_definition

GPT2 = "openai-community/gpt2"
XLMR = "FacebookAI/xlm-roberta-base"
BERT = "google-bert/bert-base-uncased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_texts():
    """Python's own reference topics: about 80 documents of English."""
    return [topics[name] for name in sorted(topics)]


@functools.cache
def hub_tokenizer(name):
    """The `tokenizers.Tokenizer` of a hub model, reading special tokens as text. Skips the test when offline."""
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(find_definition(name, for_chat=False).json)
    except wdsload.OptionError:
        pytest.skip(f"{name} cannot be fetched from the Hugging Face Hub")
    tokenizer.encode_special_tokens = True
    return tokenizer


def hub_folder(name):
    """Its files in the cache. By name, each run on chats would ask a mirror of the hub again for a file it lacks."""
    hub_tokenizer(name)
    return Path(huggingface_hub.try_to_load_from_cache(name, "tokenizer.json")).parent


def write_jsonl(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def counting_windows(path, num_samples, seq_len=4, first=0, **options):
    """Windows over first, first + 1, ..., so that a row's first id tells which window it is."""
    wdsgen.write_tokens(np.arange(first, first + num_samples * seq_len + 1), path, seq_len=seq_len, **options)
    return path


def numbered_documents(sizes, seed=0, longest=30):
    """For `sizes` of {language: count}: records whose ids all equal 1 + the record's number."""
    generator = random.Random(seed)
    languages = [language for language, count in sizes.items() for _ in range(count)]
    return [
        {"input_ids": [1 + number] * generator.randint(2, longest), "language": language}
        for number, language in enumerate(languages)
    ]


def numbered_pages(sizes, seed=0, most_pairs=5, domains=7):
    """For `sizes` of {language: count}: pages whose questions spell "PAGE.PAIR"."""
    generator = random.Random(seed)
    languages = [language for language, count in sizes.items() for _ in range(count)]
    return [
        {
            "id": number,
            "language": language,
            "domain": f"site{generator.randrange(domains)}",
            "qa_pairs": [
                {"question": f"{number}.{pair}", "answer": "a" * generator.randint(1, 30)}
                for pair in range(generator.randint(1, most_pairs))
            ],
        }
        for number, language in enumerate(languages)
    ]


def load(data, batch_size=4, **options):
    return wdsload.load(data, batch_size=batch_size, **{"tensors": "numpy", **options})


def manifest_of(path):
    return json.loads((Path(path) / "manifest.json").read_text("utf-8"))


def stored_samples(path, split="train"):
    """Every sample in stored order, by way of tarfile and NumPy."""
    samples = {}
    for shard in manifest_of(path)["shards"]:
        if split not in (None, shard["split"]):
            continue
        data = (Path(path) / shard["path"]).read_bytes()
        if shard["path"].endswith(".zst"):
            data = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True).readall()
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in archive:
                key, _, name = member.name.partition(".")
                payload = archive.extractfile(member).read()
                value = msgpack.unpackb(payload) if name == "mp" else np.load(io.BytesIO(payload))
                samples.setdefault(key, {"language": shard.get("language")})[name] = value
    return list(samples.values())


def stored_ids(path, split="train"):
    return [sample["tokens.npy"].tolist() for sample in stored_samples(path, split)]


def stored_stream(path, split="train"):
    """The tokens that windows with the default stride were cut from."""
    windows = stored_ids(path, split)
    return windows[0][:1] + [token for window in windows for token in window[1:]]


def files_of(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def plain(batch):
    """A batch as lists, for comparing with ==."""
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in batch.items()}


def plain_batches(batches):
    return list(map(plain, batches))
