"""Fuzz one parser with atheris: python tests/fuzz/run.py TARGET -max_total_time=60 -rss_limit_mb=2000"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["wdsgen", "wdsload"]):
    from targets import MAKERS, make_target

    import wdsgen.adopt
    import wdsgen.write  # noqa: F401
    import wdsload.loader  # noqa: F401


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in MAKERS:
        sys.exit(f"{__doc__}\nTargets: {' '.join(MAKERS)}")
    # libFuzzer ends the process without unwinding, so the folder is left for the user to look at.
    folder = Path(tempfile.mkdtemp(prefix="wdskit-fuzz-"))
    target = make_target(sys.argv[1], folder)
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)
    inputs = [] if any(not word.startswith("-") for word in sys.argv[2:]) else [str(corpus)]
    atheris.Setup([sys.argv[0], f"-artifact_prefix={folder}/", *inputs, *sys.argv[2:]], target.run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
