"""Datasets and states that a release wrote. Every later one must read them, and give the same batches."""

import itertools
import json
from pathlib import Path

import pytest
from corpora import load, plain

import wdsgen


def comparable(batch):
    return json.loads(json.dumps({key: value for key, value in plain(batch).items() if key != "__url__"}, default=list))


@pytest.mark.parametrize("case", sorted(Path(__file__).parent.glob("fixtures/*/*.json")), ids=lambda case: case.stem)
def test_a_stored_dataset_and_state_give_the_batches_that_they_gave(case):
    data, stored = case.with_suffix(""), json.loads(case.read_text())
    wdsgen.verify(data)
    loader = load(data, **stored["options"])
    assert list(map(comparable, itertools.islice(loader, 4))) == stored["batches"]
    loader.load_state_dict(stored["state_after_two"])
    assert list(map(comparable, itertools.islice(loader, 2))) == stored["batches"][2:] != []
