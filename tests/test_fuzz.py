"""Seeded mutations of valid input: a parser may accept it or raise a WdsError. `tests/fuzz/run.py` goes further."""

import json
import random
import re

import pytest
from fuzz.targets import MAKERS, make_target

MUTATIONS = 40
VALUES = [b"0", b"1", b"-1", b"7", b"4294967296", b"9" * 12, b"9" * 30, b"null", b"[]", b"{}", b'""', b"1.5", b"\xff"]


def without_each_field(value):
    """Copies of a JSON value, each lacking one field at some depth."""
    if isinstance(value, list):
        yield from ([other, *value[1:]] for item in value[:1] for other in without_each_field(item))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield {key: other for key, other in value.items() if key != name}
            yield from ({**value, name: other} for other in without_each_field(item))


def mutated(data, generator):
    """Aimed at numbers, strings and other bytes than zeros, since most of a tar is padding."""
    if generator.random() < 0.5 and (values := list(re.finditer(rb'\d+|"[^"]*"(?!:)', data))):
        start, stop = generator.choice(values).span()
        value = generator.choice(VALUES)
        return data[:start] + generator.choice([value, value.rjust(stop - start, b"0")[: stop - start]]) + data[stop:]
    at = generator.choice([at for at, byte in enumerate(data) if byte or any(data[max(0, at - 7) : at])])
    flipped = bytes([data[at] ^ 1 << generator.randrange(8)])
    return generator.choice(
        [data[:at], *(data[:at] + new + data[at + 1 :] for new in (b"", b"\0", b"\xff", flipped, flipped, flipped))]
    )


@pytest.mark.parametrize("name", MAKERS)
def test_a_parser_fails_only_with_our_own_errors(tmp_path, name):
    target, generator = make_target(name, tmp_path), random.Random(name)
    for seed in target.seeds:
        target.parse(seed)
    for _ in range(MUTATIONS):
        target.run(mutated(generator.choice(target.seeds), generator))


@pytest.mark.parametrize("name", [name for name in MAKERS if name.startswith("manifest")])
def test_a_manifest_that_lacks_any_field_fails_only_with_our_own_errors(tmp_path, name):
    target = make_target(name, tmp_path)
    for manifest in without_each_field(json.loads(target.seeds[0])):
        target.run(json.dumps(manifest).encode())
