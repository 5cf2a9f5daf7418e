"""`wdsgen index` gives other tools' shards a length, exact splitting and resume."""

import gzip
import io
import itertools
import random
import tarfile

import pytest
import webdataset
import zstandard
from corpora import files_of, load

import wdsgen
from wdsload import DataError, OptionError

pytestmark = pytest.mark.usefixtures("small_blocks")


def tar_bytes(first, count, form=tarfile.PAX_FORMAT):
    """With what real tars hold: `./`, folders, dots in folder names, long names, and members that are no sample."""
    generator, file = random.Random(first), io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        folder = tarfile.TarInfo("./v1.0")
        folder.type = tarfile.DIRTYPE
        archive.addfile(folder)
        members = [("README", b"no key")]
        for number in range(first, first + count):
            key = f"./v1.0/{'漢字' * 30 if number % 5 == 0 else ''}{number}"
            members += [(f"{key}.cls", b"%d" % number), (f"{key}.left.JPG", generator.randbytes(number % 7 * 1500))]
        for name, payload in members:
            member = tarfile.TarInfo(name)
            member.size = len(payload)
            archive.addfile(member, io.BytesIO(payload))
    return file.getvalue()


def bare(samples):
    return [{name: value for name, value in s.items() if name == "__key__" or name[:2] != "__"} for s in samples]


@pytest.fixture
def tars(tmp_path):
    (folder := tmp_path / "tars").mkdir()
    (folder / "a-0.tar").write_bytes(tar_bytes(0, 20))
    (folder / "a-1.tar").write_bytes(tar_bytes(20, 3, tarfile.GNU_FORMAT))
    return folder


@pytest.fixture
def stock(tars):
    samples = bare(webdataset.WebDataset(f"{tars}/a-{{0..1}}.tar", shardshuffle=False))
    assert len(samples) == 23
    return samples


@pytest.fixture(params=["in place", "zstd", "gzip", "none"])
def dataset(request, tars, stock, tmp_path, cli):
    if request.param == "in place":
        before = files_of(tars)
        cli("index", f"{tars}/a-{{0..1}}.tar")
        assert before.items() < files_of(tars).items()
        return tars
    for name, suffix, compress in (("a-0.tar", ".gz", gzip.compress), ("a-1.tar", ".zst", zstandard.compress)):
        (tars / (name + suffix)).write_bytes(compress((tars / name).read_bytes()))
        (tars / name).unlink()
    cli("index", tars, "-o", tmp_path / "out", "--compression", request.param)
    return tmp_path / "out"


def test_the_samples_are_those_of_stock_webdataset(dataset, stock, cli):
    loader = load(dataset, None, shuffle=False)
    assert len(loader) == 23
    assert bare(loader) == stock
    cli("verify", dataset)


def test_ranks_share_the_samples_exactly(dataset):
    loaders = [load(dataset, None, rank=rank, world_size=4) for rank in range(4)]
    shares = [[int(sample["cls"]) for sample in loader] for loader in loaders]
    assert sorted(map(len, shares)) == sorted(map(len, loaders)) == [5, 6, 6, 6]
    assert sorted(itertools.chain(*shares)) == list(range(23))


def test_a_state_resumes_at_the_next_sample(dataset):
    whole, loader = bare(load(dataset, None)), load(dataset, None)
    head = bare(itertools.islice(loader, 9))
    resumed = load(dataset, None)
    resumed.load_state_dict(loader.state_dict())
    assert head + bare(resumed) == whole


def test_append_and_overwrite_never_remove_the_users_tars(tars, stock):
    wdsgen.index(tars / "a-0.tar")
    wdsgen.index(tars / "a-1.tar", append=True, split="validation")
    assert bare(load(tars, None, split="validation")) == stock[20:]
    with pytest.raises(OptionError, match="in the dataset already"):
        wdsgen.index(tars / "a-1.tar", append=True)
    wdsgen.index(tars / "a-0.tar", overwrite=True)
    assert sorted(files_of(tars)) == ["a-0.tar", "a-0.tar.idx", "a-1.tar", "manifest.json"]


def test_another_tools_index_is_not_replaced_unasked(tars):
    (tars / "a-1.tar.idx").write_bytes(b"offsets")
    before = files_of(tars)
    with pytest.raises(OptionError, match="a-1.tar.idx belongs to another tool"):
        wdsgen.index(tars)
    assert files_of(tars) == before


def test_copies_inside_the_given_folder_are_not_read_again(tars, stock):
    for _ in range(2):
        wdsgen.index(tars, tars / "indexed", overwrite=True)
        assert bare(load(tars / "indexed", None, shuffle=False)) == stock


def test_tasks_and_workers_give_the_same_copy(tars, tmp_path):
    wdsgen.index(tars, tmp_path / "one", workers=1)
    for index in range(2):
        wdsgen.index(tars, tmp_path / "parts", task=(index, 2), workers=2)
    wdsgen.merge(tmp_path / "parts", tmp_path / "parts")
    assert files_of(tmp_path / "parts") == files_of(tmp_path / "one")


@pytest.mark.parametrize("name", ["b.tar.gz", "b.tar"])
def test_a_compressed_tar_needs_another_folder(tars, cli, name):
    (tars / name).write_bytes(gzip.compress(tar_bytes(50, 2)))
    assert "Give -o" in cli("index", tars, code=1)
    assert "-o" in cli("index", tars, "-o", tars, code=1)
    assert not (tars / "manifest.json").exists()


def test_a_tar_that_is_cut_or_changed_later_is_an_error(tars):
    wdsgen.index(tars)
    data = bytearray((tars / "a-0.tar").read_bytes())
    data[20_000] ^= 1
    (tars / "a-0.tar").write_bytes(data)
    with pytest.raises(DataError, match="a-0.tar"):
        list(load(tars, None))
    (tars / "a-0.tar").write_bytes(data[:10_240])
    with pytest.raises(DataError, match="a-0.tar.* cut"):
        wdsgen.index(tars, overwrite=True)
