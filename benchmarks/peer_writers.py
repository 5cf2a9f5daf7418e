"""What a user of each peer would run in place of a wdsgen command: `peer_writers.py NAME OUT INPUT [TOKENIZER]`."""

import itertools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CORES = len(os.sched_getaffinity(0))


def shard_writer(out, folder):
    sys.modules["torch"] = None  # Its import would count against webdataset.
    import numpy as np
    import webdataset as wds

    ids = np.load(folder / "tokens.npy", mmap_mode="r")
    with wds.ShardWriter(f"{out}/%06d.tar", maxsize=256e6, verbose=0) as writer:
        for start in range(0, len(ids) - 1024, 1024):
            writer.write({"__key__": str(start), "tokens.bin": ids[start : start + 1025].tobytes()})


def tokenizer_file(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, "tokenizer.json", local_files_only=True)


def datatrove(out, folder, name):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    settings = {
        "tokenizer_name_or_path": tokenizer_file(name),
        "eos_token": "<|endoftext|>",
        "shuffle_documents": False,
    }
    pipeline = [JsonlReader(str(folder)), DocumentTokenizer(str(out), **settings)]
    LocalPipelineExecutor(pipeline, tasks=CORES, logging_dir=str(out / "logs")).run()


def _mapped(out, folder, name, function):
    import datasets
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file(name))

    def encode(texts):
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]

    dataset = datasets.Dataset.from_json([str(file) for file in folder.iterdir()], cache_dir=str(out))
    dataset.map(lambda rows: function(rows, encode), batched=True, num_proc=CORES, remove_columns=dataset.column_names)


def datasets(out, folder, name):
    _mapped(out, folder, name, lambda rows, encode: {"input_ids": encode(rows["text"])})


def datasets_qa(out, folder, name):
    def sides(rows, encode):
        return {
            side: encode([pair[side] for page in rows["qa_pairs"] for pair in page]) for side in ("question", "answer")
        }

    _mapped(out, folder, name, sides)


def _batches(file):
    texts = (json.loads(line)["text"] for line in file.read_bytes().splitlines())
    return iter(lambda: list(itertools.islice(texts, 256)), [])


def bare_tokenizers(out, folder, name):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file(name))
    for batch in itertools.chain.from_iterable(map(_batches, folder.iterdir())):
        [encoding.ids for encoding in tokenizer.encode_batch_fast(batch)]


def bare_fastokens(out, folder, name):
    import fastokens

    tokenizer = fastokens.Tokenizer.from_file(tokenizer_file(name))
    for batch in itertools.chain.from_iterable(map(_batches, folder.iterdir())):
        tokenizer.encode_batch_flat(batch)


def forward_and_top_k(out, folder, name):
    import torch
    import transformers

    import wdsload

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    with torch.inference_mode():
        for batch in wdsload.load(folder, 8, shuffle=False):
            model(batch["input_ids"], use_cache=False).logits.topk(64)


def energon_prepare(out, folder):
    from megatron.energon.flavors import BaseWebdatasetFactory

    names = sorted(file.name for file in folder.glob("*.tar"))
    for name in names:
        (out / name).hardlink_to(folder / name)
    BaseWebdatasetFactory.prepare_dataset(out, names, split_parts_ratio=[("train", 1.0)], workers=CORES)


def zstd_test(out, folder):
    import subprocess

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda file: subprocess.run(["zstd", "-qt", file], check=True), folder.glob("*.zst")))


if __name__ == "__main__":
    function, output, source, *rest = sys.argv[1:]
    Path(output).mkdir()
    globals()[function](Path(output), Path(source), *rest)
