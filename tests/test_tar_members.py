"""The members that we build by hand, against those of `tarfile`."""

import tarfile

import numpy as np
import pytest

from wdsload.format import tar


def by_tarfile(name, payload):
    member = tarfile.TarInfo(name)
    member.size = len(payload)
    return member.tobuf(tarfile.PAX_FORMAT) + payload + bytes(-len(payload) % tarfile.BLOCKSIZE)


@pytest.mark.parametrize("name", ["a.txt", "folder/b.c.jpg", "z" * 100, "z" * 101, "é.txt", "\udcff.txt"])
def test_a_member_of_any_name_is_as_tarfile_writes_it(name):
    for payload in (b"", b"x" * 511, b"x" * 512, b"x" * 70_000):
        assert tar.encode_member(name, payload) == by_tarfile(name, payload)


@pytest.mark.parametrize("first", [0, 9_998, 99_999_998, 987_654_329_998])
@pytest.mark.parametrize("kind", [np.asarray, lambda rows: list(map(bytes, rows))])
def test_packed_samples_are_as_tarfile_writes_them(first, kind):
    members = {"a.npy": np.full((4, 5000), 7, np.uint8), "b.npy": np.full((4, 512), 9, np.uint8)}
    data, _ = tar.pack(f"tag-{first:012d}", {name: kind(rows) for name, rows in members.items()})
    assert data == b"".join(
        by_tarfile(f"tag-{first + at:012d}.{name}", bytes(rows[at]))
        for at in range(4)
        for name, rows in members.items()
    )
