import csv
import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from corpora import counting_windows, load, numbered_documents, numbered_pages

import wdsgen
import wdsload
from wdsload.order.mixture import Mixture
from wdsload.order.shares import alpha_shares, unimax_shares

PUBLISHED = Path(__file__).parents[2] / "shared" / "data"
SIZES = {"big": 3000, "mid": 400, "tiny": 7}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    return {name: counting_windows(root / name, size) for name, size in SIZES.items()}


def draws_of(loader, steps):
    """Each row as the name of its source and the number of its window."""
    return [
        (loader.sources[source], first // 4)
        for batch in itertools.islice(loader, steps)
        for source, first in zip(batch["source_id"].tolist(), batch["input_ids"][:, 0].tolist(), strict=True)
    ]


def assert_whole_passes(draws, sizes=SIZES):
    for name, size in sizes.items():
        own = [window for source, window in draws if source == name]
        passes = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(one)) == len(one) for one in passes)
        assert len(passes) < 5 or len(set(map(tuple, passes))) > 2


def table(name):
    if not (PUBLISHED / name).exists():
        pytest.skip("the published tables are not at hand")
    with open(PUBLISHED / name) as file:
        return list(csv.DictReader(file))


def test_alpha_gives_the_published_mfaq_rates():
    rows = table("mfaq_counts.csv")
    shares = dict(
        zip(
            (row["lang"] for row in rows),
            alpha_shares(np.array([float(row["pages"]) for row in rows]), 0.3),
            strict=False,
        )
    )
    assert [shares[name] for name in ("en", "de", "ru", "hr")] == pytest.approx(
        [0.13995, 0.08413, 0.05213, 0.01926], abs=1e-5
    )


def test_unimax_and_alpha_give_the_three_published_columns():
    rows = table("unimax_table8.csv")
    sizes = np.array([float(row["chars_billions"]) for row in rows])
    for column, shares in {
        "pct_tau_3.33": alpha_shares(sizes, 1 / 3.33),
        "pct_unimax_1x": unimax_shares(sizes, 4653.056, 1),
        "pct_unimax_eighth": unimax_shares(sizes, 581.632, 1),
    }.items():
        assert 100 * shares == pytest.approx([float(row[column]) for row in rows], abs=0.02)


def test_a_mixture_equals_a_plain_merge_by_due_time():
    generator = np.random.default_rng(0)
    for _ in range(30):
        rates = generator.dirichlet(np.full(generator.integers(2, 9), 0.4))
        rates[generator.integers(len(rates))] *= generator.integers(2)
        rates /= rates.sum()
        oracle = sorted(((k + 0.5) / rate, s, k) for s, rate in enumerate(rates) if rate for k in range(300))
        mixture, start = Mixture([]).then([(0, rates)], 0, np.zeros(len(rates), int)), int(generator.integers(250))
        assert list(zip(*mixture.draws(start, start + 40), strict=False)) == [
            (s, k) for _, s, k in oracle[start : start + 40]
        ]
        assert mixture.draws_before(start).tolist() == [
            sum(s == at for _, s, _ in oracle[:start]) for at in range(len(rates))
        ]


def test_shares_follow_the_weights_down_to_one_in_ten_thousand(sources):
    weights = {"big": 0.3, "mid": 0.6999, "tiny": 0.0001}
    loader = load(sources, 100, weights=weights, epochs=None)
    draws = draws_of(loader, 100)
    assert Counter(source for source, _ in draws) == {"big": 3000, "mid": 6999, "tiny": 1}
    assert_whole_passes(draws)
    assert loader.mixture["mid"] == pytest.approx({"share": 0.6999, "repeats": 0.6999 * 3407 / 400})
    assert len(load(sources, 100, weights=weights)) == 35


def test_every_rank_sees_every_large_source_and_the_steps_do_not_depend_on_ranks(sources):
    options = {"alpha": 0.3, "steps_per_epoch": 30}
    ranks = [draws_of(load(sources, 8, rank=rank, world_size=4, **options), 30) for rank in range(4)]
    assert all({"big", "mid"} <= {source for source, _ in draws} for draws in ranks)
    alone = draws_of(load(sources, 32, **options), 30)
    for step in range(30):
        assert Counter(d for draws in ranks for d in draws[8 * step :][:8]) == Counter(alone[32 * step :][:32])


def test_weights_change_at_the_given_sample_count(sources):
    weights = {0: {"big": 1, "mid": 1, "tiny": 0}, 130: {"big": 0, "mid": 1, "tiny": 1}}
    draws = draws_of(load(sources, 20, weights=weights), 50)
    assert Counter(source for source, _ in draws[:130]) == {"big": 65, "mid": 65}
    assert Counter(source for source, _ in draws[130:]) == {"mid": 435, "tiny": 435}
    assert_whole_passes(draws)


@pytest.mark.parametrize("monolingual", [False, True])
def test_sources_keep_their_places_through_changes_at_resumes(sources, monolingual):
    draws, state = [], None
    for weights in (None, {"mid": 3, "tiny": 1}, {"tiny": 1, "big": 1}, {"big": 1, "mid": 8, "tiny": 1}):
        chosen = {name: sources[name] for name in weights or ("big", "mid")}
        loader = load(chosen, 10, weights=weights, epochs=None, monolingual=monolingual)
        if state:
            loader.load_state_dict(state, allow_changes=("weights", "sources"))
        draws += (part := draws_of(loader, 40))
        state = loader.state_dict()
        for name, weight in (weights or {}).items():
            assert sum(source == name for source, _ in part) == pytest.approx(
                400 * weight / sum(weights.values()), abs=10
            )
    assert_whole_passes(draws)


def test_a_change_of_weights_in_the_middle_of_a_page_finishes_the_page(tmp_path):
    wdsgen.write_qa(numbered_pages({"de": 40, "en": 40}, most_pairs=9), tmp_path)
    questions, state = [], None
    for weight in (1, 5, 2, 9, 3):
        loader = load(tmp_path, 7, weights={"de": 3, "en": weight})
        if state:
            loader.load_state_dict(state, allow_changes=["weights"])
        questions += [question for batch in itertools.islice(loader, 3) for question in batch["question"]]
        state = loader.state_dict()
    pairs = [tuple(map(int, question.split("."))) for question in questions]
    assert len(set(pairs)) == len(pairs)
    assert all(pair == 0 or pairs[at - 1] == (page, pair - 1) for at, (page, pair) in enumerate(pairs))


def test_monolingual_steps_hold_one_language_on_every_rank_in_the_right_shares(tmp_path):
    wdsgen.write_qa(numbered_pages({"de": 300, "en": 2000, "sw": 40}), tmp_path)
    loaders = [load(tmp_path, 2, rank=r, world_size=2, alpha=0.3, monolingual=True, epochs=None) for r in range(2)]
    steps = [
        {*one["source_id"], *other["source_id"]} for one, other in itertools.islice(zip(*loaders, strict=False), 10_000)
    ]
    assert set(map(len, steps)) == {1}
    expected = np.array([300, 2000, 40]) ** 0.3
    assert np.bincount([min(step) for step in steps]) / 10_000 == pytest.approx(expected / expected.sum(), abs=0.002)


def test_shares_are_of_tokens_and_unequal_windows_are_padded(tmp_path, sources):
    data = {"short": sources["big"], "long": counting_windows(tmp_path, 500, seq_len=19)}
    batch = load(data, 1000, weights={"short": 1, "long": 1}).batch_at(0)
    assert np.bincount(batch["source_id"]).tolist() == [800, 200]
    assert ((batch["targets"] != -100).sum(axis=1) == np.array([4, 19])[batch["source_id"]]).all()
    assert {batch["input_ids"].shape[1] for batch in load(data, 100, monolingual=True)} == {4, 19}


def test_languages_picks_some_without_resampling(tmp_path):
    wdsgen.write_docs(numbered_documents({"de": 9, "en": 20, "sw": 3}), tmp_path, language_field="language")
    loader = load(tmp_path, languages=["sw", "de"])
    assert loader.sources == ["de", "sw"]
    assert sorted(first for batch in loader for first in batch["input_ids"][:, 0]) == [*range(1, 10), 30, 31, 32]


def test_unimax_caps_the_epochs_of_small_sources(sources):
    mixture = load(sources, unimax=(10_000, 2)).mixture
    assert [mixture[name]["share"] for name in SIZES] == pytest.approx([0.593, 0.4, 0.007])


def test_sources_with_different_tokenizers_are_refused(tmp_path):
    for name in ("bytes", "chars"):
        wdsgen.write_tokens(["some text"], tmp_path / name, seq_len=2, tokenizer=name)
    with pytest.raises(wdsload.OptionError, match="different tokenizers"):
        load({"a": tmp_path / "bytes", "b": tmp_path / "chars"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"big": 1}}, "leaves out"),
        ({"weights": {"big": 1, "mid": 1, "tiny": 1, "huge": 1}}, "names 'huge'"),
        ({"weights": {"big": -1, "mid": 1, "tiny": 1}}, "none negative"),
        ({"weights": {5: {"big": 1}}}, "each sample count from 0"),
        ({"alpha": 0.3, "unimax": (1, 1)}, "Give one of them"),
        ({"unimax": (1e9, 1)}, "Lower the budget"),
    ],
)
def test_a_mixture_that_cannot_be_is_refused(sources, options, message):
    with pytest.raises(wdsload.OptionError, match=message):
        load(sources, **options)


@pytest.mark.parametrize("steps", [5, 8])
def test_dropping_a_source_late_in_an_epoch_never_rewinds_the_rest(tmp_path, steps):
    small, large = counting_windows(tmp_path / "small", 8), counting_windows(tmp_path / "large", 24)
    before, after = load({"small": small, "large": large}), load({"small": small})
    draws = draws_of(before, steps)
    after.load_state_dict(before.state_dict(), allow_changes=["sources"])
    draws += draws_of(after, 2) + draws_of(after, 2)
    assert sum(source == "small" for source, _ in draws) == steps + 16
    assert_whole_passes(draws, {"small": 8})
