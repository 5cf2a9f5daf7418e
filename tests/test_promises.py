"""The promises, for every kind of sample and every way of forming batches."""

import itertools
import json
from collections import Counter
from unittest import mock

import pytest
from corpora import counting_windows, load, numbered_documents, numbered_pages, plain, plain_batches

import wdsgen
import wdsload

SIZES = {"de": 23, "en": 61, "sw": 3}
WEIGHTS = {"de": 1, "en": 2, "sw": 1}
ONCE = [
    ("windows", {}),
    ("windows", {"seq_len": 3}),
    ("windows", {"shuffle": False}),
    ("packed", {"seq_len": 9, "extra_keys": ["sample_id", "position_ids"]}),
    ("docs", {}),
    ("docs", {"monolingual": True}),
    ("docs", {"group_by_length": True}),
    ("docs", {"group_by_length": True, "monolingual": True}),
    ("docs", {"batch_size": None, "max_tokens": 70}),
    ("docs", {"batch_size": None, "max_tokens": 70, "group_by_length": True}),
    ("qa", {}),
    ("qa", {"whole_pages": True}),
    ("qa", {"shuffle": False}),
    ("qa", {"monolingual": True, "whole_pages": True}),
    ("qa", {"group_by_length": True}),
    ("qa", {"group_by_length": True, "whole_pages": True, "batch_size": None, "max_tokens": 200}),
]
REPEATING = [
    ("windows", {"epochs": None}),
    ("windows", {"steps_per_epoch": 3}),
    ("windows", {"epochs": 2, "last_batch": "drop"}),
    ("windows", {"batch_size": None}),
    ("docs", {"weights": {0: WEIGHTS, 30: {"de": 1, "en": 0, "sw": 5}}}),
    ("docs", {"alpha": 0.3, "monolingual": True}),
    ("docs", {"weights": WEIGHTS, "group_by_length": True, "epochs": None}),
    ("docs", {"group_by_length": True, "last_batch": "drop"}),
    ("qa", {"alpha": 0.3, "single_domain": True, "monolingual": True, "steps_per_epoch": 4}),
    ("qa", {"weights": WEIGHTS, "last_batch": "pad"}),
    ("qa", {"single_domain": True}),
]


def names(cases):
    return [f"{kind}-{'-'.join(options)}" for kind, options in cases]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("promises")
    with mock.patch("wdsgen.output.shards.BLOCK_BYTES", 6 << 10):
        counting_windows(root / "windows", 75, shard_size="2KB")
        wdsgen.write_tokens(numbered_documents({"en": 80}), root / "packed", seq_len=32, pack="best-fit")
        wdsgen.write_docs(numbered_documents(SIZES), root / "docs", language_field="language", shard_size="2KB")
        wdsgen.write_qa(numbered_pages(SIZES), root / "qa", tokenizer="bytes", shard_size="3KB")
    return root


@pytest.fixture(autouse=True)
def _short_stretches(monkeypatch):
    """So that these small datasets cross the edges of stretches and chunks."""
    monkeypatch.setattr("wdsload.planner.MIN_STRETCH_STEPS", 3)
    monkeypatch.setattr("wdsload.planner.SORTED_STEPS", 3)
    monkeypatch.setattr("wdsload.planner.STRETCH_ROWS", 10)


def loader_of(data, kind, options, **more):
    return load(data / kind, **{"batch_size": 6, "extra_keys": ["sample_id"], **options, **more})


def rows_in(batch):
    ids = batch["sample_id"][batch["sample_mask"]].tolist()
    if "page_id" not in batch:
        return ids
    texts = [
        bytes(row[mask == 1].tolist())
        for row, mask in zip(batch["question_input_ids"], batch["question_attention_mask"], strict=False)
    ]
    return texts[: len(ids)]


def steps_of(loader, count):
    """So many steps, over as many loops as that takes."""
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), count)


@pytest.mark.parametrize(("kind", "options"), ONCE, ids=names(ONCE))
def test_an_epoch_gives_each_row_once_in_len_steps_on_every_rank(data, kind, options):
    everything = Counter(
        row
        for batch in load(data / kind, 7, shuffle=False, seq_len=options.get("seq_len"), extra_keys=["sample_id"])
        for row in rows_in(batch)
    )
    assert set(everything.values()) == {1}
    for world_size in (1, 3, 7):
        loaders = [loader_of(data, kind, options, rank=rank, world_size=world_size) for rank in range(world_size)]
        for _ in range(2):
            lengths, ranks = list(map(len, loaders)), [list(map(rows_in, loader)) for loader in loaders]
            assert lengths == list(map(len, ranks)) == lengths[:1] * world_size
            assert Counter(row for steps in ranks for rows in steps for row in rows) == everything
            assert len({json.dumps(loader.state_dict()) for loader in loaders}) == 1


@pytest.mark.parametrize(("kind", "options"), ONCE + REPEATING, ids=names(ONCE + REPEATING))
def test_a_state_from_any_step_resumes_the_uninterrupted_run(data, kind, options):
    loader = loader_of(data, kind, options, rank=1, world_size=2)
    count = 12 if options.get("epochs", 1) is None else len(loader) + 2
    states, batches = [loader.state_dict()], []
    for batch in steps_of(loader, count + 4):
        batches.append(plain(batch))
        states.append(json.loads(json.dumps(loader.state_dict())))
    for step, state in enumerate(states[:count]):
        resumed = loader_of(data, kind, options, rank=1, world_size=2)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert plain_batches(steps_of(resumed, 4)) == batches[step : step + 4]
    assert plain(loader.batch_at(count)) == batches[count]


@pytest.mark.parametrize(("kind", "options"), ONCE, ids=names(ONCE))
def test_a_run_that_keeps_changing_its_shape_repeats_and_misses_nothing(data, kind, options):
    whole = loader_of(data, kind, options)
    expected, seen, state = Counter(row for batch in whole for row in rows_in(batch)), Counter(), None
    for world_size, extra in itertools.cycle([(2, 0), (3, 1), (1, 3)]):
        size = {"max_tokens": options["max_tokens"] + extra} if "max_tokens" in options else {"batch_size": 6 + extra}
        taken = []
        for rank in range(world_size):
            loader = loader_of(data, kind, options, rank=rank, world_size=world_size, **size)
            if state:
                loader.load_state_dict(state)
                loader.set_epoch(0)
            taken += itertools.islice(loader, 1 + extra % 2)
        if not taken:
            break
        seen.update(row for batch in taken for row in rows_in(batch))
        state = loader.state_dict()
    assert seen == expected


def test_after_a_restore_the_loop_finishes_the_epoch_or_starts_the_next(data):
    loader = loader_of(data, "windows", {})
    first = plain_batches(itertools.islice(loader, len(loader)))
    at_end, second = loader.state_dict(), plain_batches(loader)
    resumed = loader_of(data, "windows", {})
    resumed.load_state_dict(at_end)
    assert (resumed.epoch, plain_batches(resumed)) == (1, second)
    resumed.load_state_dict(at_end)
    resumed.set_epoch(0)
    assert (plain_batches(resumed), plain_batches(resumed)) == ([], second)
    resumed.set_epoch(0)
    assert plain_batches(resumed) == first


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("docs", {"seed": 1}, "seed=0, and this loader has seed=1"),
        ("docs", {"shuffle": False}, "shuffle=True"),
        ("docs", {"languages": ["de"]}, "allow_changes"),
        ("docs", {"alpha": 0.5}, r"allow_changes=\('weights',\)"),
        ("qa", {}, "fingerprint of 'de' differs"),
    ],
)
def test_a_state_of_other_data_or_options_is_refused_by_name(data, kind, options, message):
    with pytest.raises(wdsload.StateError, match=message):
        loader_of(data, kind, options).load_state_dict(loader_of(data, "docs", {}).state_dict())


def test_something_that_is_no_state_is_refused(data):
    with pytest.raises(wdsload.StateError, match="not a loader's state"):
        loader_of(data, "docs", {}).load_state_dict({"model": 1})


def test_map_keeps_every_promise_and_other_stages_give_them_up_by_name(data):
    loader = loader_of(data, "windows", {}).map(lambda batch: {"ids": batch["sample_id"]})
    expected = plain_batches(loader_of(data, "windows", {}))
    assert plain(next(iter(loader))) == plain(loader.batch_at(0)) == {"ids": expected[0]["sample_id"]}
    assert (len(loader.to_tuple("ids")), loader.state_dict()["step"]) == (13, 1)
    for name, stage in (("shuffle", loader.shuffle(3)), ("select", loader.select(bool))):
        for ask in (len, wdsload.Loader.state_dict, lambda pipeline: pipeline.batch_at(0)):
            with pytest.raises(wdsload.WdsError, match=f"stage '{name}'"):
                ask(stage)
        assert len(list(stage)) == 13
    with pytest.raises(wdsload.OptionError, match="returned None"):
        list(loader.map(print))
