import itertools
import json
import os
import random

import numpy as np
import pytest
from corpora import counting_windows, load, manifest_of, plain, plain_batches

import wdsload
from wdsload.format import manifest
from wdsload.order.permutation import derive, permutation, permute


def windows_in(batch):
    return (batch["input_ids"][batch["sample_mask"], 0] // 4).tolist()


def job(path, world_size, batch_size, **options):
    """[step][rank] -> the windows in that batch."""
    loaders = [load(path, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    ranks = [list(map(windows_in, loader)) for loader in loaders]
    assert {len(steps) for steps in ranks} == {len(loader) for loader in loaders} == {len(ranks[0])}
    return list(zip(*ranks, strict=True))


def oracle_step_sizes(size, global_batch, last_batch):
    sizes = [global_batch] * (size // global_batch)
    if size % global_batch and last_batch != "drop":
        sizes.append(size % global_batch)
    if last_batch == "short" and len(sizes) > 1 and sizes[-1] < global_batch / 2:
        both = sizes[-2] + sizes[-1]
        sizes[-2:] = both - both // 2, both // 2
    return sizes


@pytest.mark.parametrize("case", range(40))
def test_every_sample_arrives_once_in_equal_steps_on_any_world_size(tmp_path, case, small_blocks):
    generator = random.Random(case)
    size = [1, 2, 3, 23][case] if case < 4 else generator.randint(1, 260)
    world_size, batch_size = generator.choice([1, 2, 3, 5, 7, 13]), generator.randint(1, 6)
    last_batch = generator.choice(["short", "pad"] + ["drop"] * (size >= world_size * batch_size))
    counting_windows(tmp_path, size, shard_size=generator.choice([1, 900, 5000, 10**6]))
    shuffled, stored = (job(tmp_path, world_size, batch_size, last_batch=last_batch, shuffle=s) for s in (True, False))
    sizes = oracle_step_sizes(size, world_size * batch_size, last_batch)
    for steps in (shuffled, stored):
        assert [sum(map(len, step)) for step in steps] == sizes
        assert all(max(map(len, step)) - min(map(len, step)) <= 1 for step in steps)
        assert len({window for step in steps for rows in step for window in rows}) == sum(sizes)
    assert [window for step in stored for rows in step for window in rows] == list(range(sum(sizes)))


def test_the_global_batch_alone_decides_what_is_in_each_step(tmp_path, small_blocks):
    counting_windows(tmp_path, 500, shard_size="3KB")
    runs = [[sorted(itertools.chain(*step)) for step in job(tmp_path, n, 12 // n, epochs=2)] for n in (1, 2, 3, 12)]
    assert runs[1:] == runs[:-1]


def test_a_rank_with_no_row_gets_one_filler_and_pad_fills_the_batch(tmp_path):
    counting_windows(tmp_path, 3)
    (batch,) = load(tmp_path, 2, rank=3, world_size=4)
    assert (plain(batch)["targets"], plain(batch)["sample_mask"]) == ([[-100] * 4], [False])
    (batch,) = load(tmp_path, 5, last_batch="pad")
    assert batch["sample_mask"].tolist() == [True] * 3 + [False] * 2
    assert (batch["targets"][3:] == -100).all()
    with pytest.raises(wdsload.OptionError, match="leaves no step"):
        list(load(tmp_path, 5, last_batch="drop"))


def test_each_loop_is_a_new_epoch_that_set_epoch_can_bring_back(tmp_path, small_blocks):
    counting_windows(tmp_path, 100)
    loader = load(tmp_path)
    epochs = [plain_batches(loader) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2] != epochs[0]
    assert loader.epoch == 3
    assert plain_batches(load(tmp_path, epochs=3)) == [*itertools.chain(*epochs)]
    assert plain_batches(load(tmp_path, seed=1)) not in epochs
    loader.set_epoch(1)
    iter(loader)  # A loop that never yields leaves its epoch alone.
    assert plain(next(iter(loader))) == epochs[1][0]
    assert plain_batches(loader) == epochs[2]


def test_an_endless_loader_has_full_batches_and_continues(tmp_path, small_blocks):
    loader = load(counting_windows(tmp_path, 10), 4, epochs=None)
    windows = [window for _ in range(3) for batch in itertools.islice(loader, 5) for window in windows_in(batch)]
    assert [sorted(windows[at : at + 10]) for at in range(0, 60, 10)] == [list(range(10))] * 6
    assert loader.epoch == 5
    with pytest.raises(TypeError, match="endless"):
        len(loader)


def test_steps_per_epoch_continues_a_shuffled_pass_and_restarts_an_unshuffled_one(tmp_path, small_blocks):
    counting_windows(tmp_path, 50)
    loader = load(tmp_path, steps_per_epoch=3)
    assert len(loader) == 3
    steps = [batch for _ in range(6) for batch in plain_batches(loader)]
    assert steps == plain_batches(itertools.islice(load(tmp_path, epochs=None), 18))
    loader = load(tmp_path, steps_per_epoch=2, shuffle=False)
    assert [list(map(windows_in, loader)) for _ in range(2)] == [[[0, 1, 2, 3], [4, 5, 6, 7]]] * 2


@pytest.mark.parametrize("options", [{}, {"last_batch": "drop"}, {"steps_per_epoch": 4}, {"epochs": None}])
def test_batch_at_gives_any_step_without_disturbing_the_loop(tmp_path, options, small_blocks):
    options = {"rank": 1, "world_size": 2, "batch_size": 3, **options}
    loader, other = load(counting_windows(tmp_path, 31), **options), load(tmp_path, **options)
    expected = plain_batches(itertools.islice(itertools.chain.from_iterable(itertools.repeat(other)), 20))
    for step, batch in enumerate(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 20)):
        assert plain(batch) == expected[step]
        assert plain(loader.batch_at(19 - step)) == expected[19 - step]
    if options.get("epochs", 1):
        assert plain(loader.batch_at(1, epoch=2)) == expected[2 * len(loader) + 1]


@pytest.mark.parametrize("last_batch", ["short", "drop"])
def test_single_samples_differ_by_at_most_one_and_feed_stock_stages(tmp_path, last_batch, small_blocks):
    counting_windows(tmp_path, 23)
    loaders = [load(tmp_path, None, rank=rank, world_size=5, last_batch=last_batch) for rank in range(5)]
    lengths, ranks = list(map(len, loaders)), [list(loader) for loader in loaders]
    assert lengths == list(map(len, ranks)) == ([5, 5, 5, 4, 4] if last_batch == "short" else [4] * 5)
    assert len({sample["__key__"] for samples in ranks for sample in samples}) == sum(lengths)
    assert len({json.dumps(loader.state_dict()) for loader in loaders}) == 1
    stock = load(tmp_path, None).shuffle(5).to_tuple("input_ids", "targets").batched(10)
    assert [inputs.shape for inputs, _ in stock] == [(10, 4), (10, 4), (3, 4)]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "2", "WORLD_SIZE": "4"}, (2, 4)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "4294967290"}, (0, 1)),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "5", "WORLD_SIZE": "16"}, (5, 16)),
    ],
)
def test_ranks_come_from_the_launcher_even_after_load(tmp_path, monkeypatch, variables, expected):
    loader, explicit = load(counting_windows(tmp_path, 64)), load(tmp_path, rank=1, world_size=3)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (loader.rank, loader.world_size) == expected
    assert sum(len(batch["input_ids"]) for batch in loader) == 64 // expected[1]
    assert (explicit.rank, explicit.world_size) == (1, 3)


def test_permutations_are_permutations_and_even():
    for size in (1, 2, 3, 42, 129):
        keys = np.random.default_rng(0).integers(0, 2**63, 3000)
        which, index = np.divmod(np.arange(3000 * size), size)
        orders = permute(index, which, np.full(3000, size), keys).reshape(-1, size)
        assert (np.sort(orders) == np.arange(size)).all()
        assert np.abs(np.bincount(orders[:, 0]) - 3000 / size).max() < 5 * (3000 / size) ** 0.5


def test_permutations_keep_their_golden_values():
    assert derive(0, "pass", "en", 1) == 13252467106096275731
    assert permutation(8, 1).tolist() == [0, 5, 4, 1, 2, 6, 7, 3]
    order = permute(np.arange(6), np.zeros(6, int), np.array([6]), np.array([0x123456789ABCDEF]))
    assert order.tolist() == [4, 2, 5, 3, 1, 0]


@pytest.fixture(scope="module")
def million(tmp_path_factory):
    """A million samples, in shards of 100,000 that are all links to one."""
    return linked_shards(counting_windows(tmp_path_factory.mktemp("million"), 100_000), 10)


def linked_shards(path, count):
    stored = manifest.decode_manifest((path / "manifest.json").read_bytes(), "")
    (shard,), document = stored.shards, manifest_of(path)
    document["shards"] = [{**document["shards"][0], "path": f"{number}.tar.zst"} for number in range(count)]
    for entry in document["shards"]:
        os.symlink(shard.path, path / entry["path"])
    document["fingerprint"] = manifest.fingerprint([shard] * count)
    (path / "manifest.json").write_text(json.dumps(document))
    return path


@pytest.mark.parametrize("world_size", [2, 7])
def test_ranks_together_read_each_block_about_once(million, world_size):
    loaders = [load(million, 32, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert sum(len(batch["input_ids"]) for loader in loaders for batch in loader) == 1_000_000
    size = sum(shard["size_bytes"] for shard in manifest_of(million)["shards"])
    assert sum(loader.stats["bytes_fetched"] for loader in loaders) < 1.25 * size


def test_neighbours_in_the_order_come_from_all_over_the_data(million):
    loader = load(million, 512, extra_keys=["sample_id"])
    ids = loader.batch_at(700)["sample_id"]
    assert len(set(ids // 128)) >= 500
    assert np.histogram(ids, 4, (0, 1_000_000))[0].min() > 80


def test_a_shell_in_one_of_several_slurm_tasks_is_asked_for_its_rank(tmp_path, monkeypatch):
    loader = load(counting_windows(tmp_path / "data", 64))
    for name, value in {"PROCID": "0", "NTASKS": "4", "STEP_ID": "0", "PTY_PORT": "1", "TASK_PID": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr("os.ctermid", lambda: tmp_path / "terminal")
    assert loader.world_size == 4
    (tmp_path / "terminal").touch()
    with pytest.raises(wdsload.OptionError, match="srun --pty.*rank=0 and world_size=1"):
        next(iter(loader))
