"""Training jobs on the loopback interface, and the data and manual sections that they run."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from corpora import real_texts

import wdsgen

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "ACCELERATE_USE_CPU": "true",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(EXAMPLES)]),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_together(*jobs, cwd, fails=False):
    """Runs Python once for each (arguments, variables), all at the same time, and returns what they printed."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+"))
        processes = []
        for arguments, variables in jobs:
            command, environment = [sys.executable, *map(str, arguments)], os.environ | _ENVIRONMENT | variables
            process = subprocess.Popen(command, cwd=cwd, env=environment, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        with contextlib.suppress(subprocess.TimeoutExpired):
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                processes[codes.index(None)].wait(240)
        log.seek(0)
        output = log.read()
    assert any(codes) if fails else set(codes) == {0}, output
    return output


def torchrun(ranks, *arguments, port=None):
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *arguments], {}


def run_ranks(ranks, *arguments, cwd):
    """As torchrun would start them, less the seconds that it takes to start itself."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    jobs = [(arguments, shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))) for rank in range(ranks)]
    return run_together(*jobs, cwd=cwd)


def byte_windows(path, train=100, validation=25, seq_len=64):
    """English text in that many windows. The last of each split is short."""
    text = "".join(real_texts()).encode("ascii", "ignore").decode()
    texts = {"train": [text[: train * seq_len - 2]], "validation": [text[-(validation * seq_len - 2) :]]}
    wdsgen.write_tokens(texts, path, seq_len=seq_len, tokenizer="bytes")
    return path


def run_manual_section(heading, folder, monkeypatch):
    """Runs the Python blocks under a heading of docs/frameworks.md, and returns the variables that they set."""
    byte_windows(folder / "data" / "web")
    monkeypatch.chdir(folder)
    section = (ROOT / "docs" / "frameworks.md").read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    variables = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(block, variables)
    return variables
