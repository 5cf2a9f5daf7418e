"""examples/train_ddp.py under a real torchrun. Run as a script, this file is the program of the other jobs."""

import itertools
import json
import os
import re
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
from corpora import stored_ids
from jobs import EXAMPLES, byte_windows, free_port, run_together, torchrun

import wdsload

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

TRAIN = [EXAMPLES / "train_ddp.py", "data", "--global-batch=6", "--accumulate=2", "--save-every=3"]


def losses(output):
    return [float(loss) for loss in re.findall(r"validation loss (\S+)", output)]


def checkpoint(path):
    return torch.load(path, weights_only=True)


def assert_same_weights(path, folder):
    torch.testing.assert_close(checkpoint(path)["model"], checkpoint(folder / "whole.pt")["model"], atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An epoch is 17 batches, so its last update has one. Two windows of validation leave a third rank no row."""
    folder = tmp_path_factory.mktemp("ddp")
    byte_windows(folder / "data", train=100, validation=2, seq_len=16)
    return folder


@pytest.fixture(scope="module")
def whole_run(folder):
    return losses(run_together(torchrun(2, *TRAIN, "--checkpoint=whole.pt"), cwd=folder))


@pytest.fixture(scope="module")
def killed(folder):
    output = run_together(torchrun(2, __file__, "die", *TRAIN, "--checkpoint=killed.pt"), cwd=folder, fails=True)
    assert "SIGKILL" in output, output
    state = checkpoint(folder / "killed.pt")["loader"]
    assert (state["epoch"], state["step"]) == (0, 6)
    return folder / "killed.pt"


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_killed_job_resumes_on_other_ranks_to_the_same_weights_and_validation_loss(folder, whole_run, killed, ranks):
    path = shutil.copy(killed, folder / f"resumed-{ranks}.pt")
    arguments = [*TRAIN, f"--checkpoint={path}"]
    output = run_together((arguments, {}) if ranks == 1 else torchrun(ranks, *arguments), cwd=folder)
    assert_same_weights(path, folder)
    assert losses(output) == pytest.approx(whole_run, abs=1e-5)


def test_the_validation_loss_is_the_mean_over_all_stored_targets(folder, whole_run):
    model = runpy.run_path(EXAMPLES / "tiny_model.py")["TinyTransformer"](
        wdsload.load(folder / "data", 1).vocab_size, 16
    )
    model.load_state_dict(checkpoint(folder / "whole.pt")["model"])
    windows = [torch.tensor(ids) for ids in stored_ids(folder / "data", "validation")]
    logits = torch.cat([model(window[None, :-1])[0] for window in windows])
    expected = torch.nn.functional.cross_entropy(logits, torch.cat([window[1:] for window in windows]))
    assert whole_run[1] == pytest.approx(expected.item(), abs=1e-5)
    assert whole_run[1] < whole_run[0]


def test_two_nodes_train_as_one_does(folder, whole_run):
    port = free_port()
    nodes = [torchrun(1, "--nnodes=2", f"--node-rank={n}", *TRAIN, "--checkpoint=nodes.pt", port=port) for n in (0, 1)]
    assert losses(run_together(*nodes, cwd=folder)) == pytest.approx(whole_run, abs=1e-6)
    assert_same_weights(folder / "nodes.pt", folder)


@pytest.fixture(scope="module")
def reports(folder):
    run_together(torchrun(2, __file__, "report"), cwd=folder)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


def test_a_loader_built_before_init_process_group_reads_its_ranks_part(reports):
    assert [len(report["whole"]) for report in reports] == [17, 17]
    assert sorted(id_ for report in reports for batch in report["whole"] for id_ in batch) == list(range(100))


def test_the_state_goes_through_distributed_checkpoint(reports):
    for report in reports:
        assert report["resumed"] == report["whole"][5:]


def die():
    """The example, whose second rank is killed two updates after a checkpoint."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    updates = itertools.count(1)

    def after_update(*_):
        if next(updates) == 5 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(after_update)
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")


def report():
    import torch.distributed.checkpoint as dcp

    # With the launcher's variables gone, the rank can only come from the group that is made later.
    rank, world_size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    first, second = (wdsload.load("data", 3, extra_keys=["sample_id"]) for _ in range(2))
    assert len(first) == 34
    torch.distributed.init_process_group("gloo", rank=rank, world_size=world_size)
    whole = []
    for batch in first:
        whole.append(batch["sample_id"].tolist())
        if len(whole) == 5:
            dcp.save({"loader": first}, checkpoint_id="dcp")
    dcp.load({"loader": second}, checkpoint_id="dcp")
    resumed = [batch["sample_id"].tolist() for batch in second]
    Path(f"rank-{rank}.json").write_text(json.dumps({"whole": whole, "resumed": resumed}))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    {"die": die, "report": report}[sys.argv[1]]()
