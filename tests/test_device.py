import itertools
import time

import numpy as np
import pytest
from corpora import counting_windows, files_of, numbered_documents, numbered_pages

import wdsgen
import wdsload
from wdsload.device import Feeder, Link

torch = pytest.importorskip("torch")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("device")
    wdsgen.write_tokens(np.arange(60_000, 65_536), root / "uint16", seq_len=7)
    wdsgen.write_tokens(np.arange(2**32 - 500, 2**32), root / "uint32", seq_len=7)
    wdsgen.write_tokens(numbered_documents({"en": 90}), root / "packed", seq_len=40, pack="best-fit")
    wdsgen.write_docs(numbered_documents({"en": 50}), root / "docs")
    wdsgen.write_qa(numbered_pages({"en": 30}), root / "qa", tokenizer="bytes")
    for name, form in (("top", {"top_k": 4}), ("dense", {"dense": True})):
        wdsgen.write_teacher(root / "docs", root / name, model=lambda ids: torch.rand(*ids.shape, 51), **form)
    return root


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uint16", {"shuffle_buffer": 1}),
        ("uint32", {"last_batch": "pad"}),
        ("packed", {"layout": "hf", "extra_keys": ["cu_seq_lens"]}),
        ("docs", {"pad_id": -1}),
        ("docs", {"pad_id": 2**40}),
        ("qa", {}),
        ("qa", {"pad_id": -(2**40)}),
        ("top", {}),
        ("dense", {}),
    ],
)
def test_batches_on_a_device_equal_the_plain_ones(data, device, name, options):
    batches = list(wdsload.load(data / name, 6, device=device, **options))
    for batch, expected in zip(batches, wdsload.load(data / name, 6, **options), strict=True):
        assert list(batch) == list(expected)
        assert all(
            value.is_contiguous() and value.device.type == device for value in batch.values() if torch.is_tensor(value)
        )
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_device=False)


class SlowLink(Link):
    """Its copies stay under way until somebody waits for them."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.under_way, self.sizes = [], []

    def copy(self, buffer):
        self.under_way.append((buffer, buffer.clone()))
        self.sizes.append(len(buffer))
        return super().copy(buffer)[0], len(self.under_way)

    def wait(self, event):
        assert all(torch.equal(*pair) for pair in self.under_way[:event] if pair)
        self.under_way[:event] = [None] * event


def test_ids_travel_narrow_and_no_buffer_is_reused_while_its_copy_is_under_way():
    link = SlowLink()
    feeder = Feeder(link, 2)
    sent = feeder.send({"input_ids": np.full((4, 64), 65_000 + n, np.uint16)} for n in range(20))
    batches = list(map(feeder.receive, sent))
    link.wait(10)
    assert [batch["input_ids"].unique().item() for batch in batches] == list(range(65_000, 65_020))
    assert link.sizes == [2 * 2 * 4 * 64] * 10


@pytest.mark.parametrize("name", ["uint16", "uint32"])
def test_a_device_without_unsigned_types_gets_the_same_ids(data, monkeypatch, name):
    monkeypatch.setattr("wdsload.device._KNOW_UNSIGNED", ())
    batches, expected = (list(wdsload.load(data / name, 6, device=device)) for device in ("cpu", None))
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_each_tensor_has_memory_of_its_own(data, device):
    for batch in wdsload.load(data / "qa", 6, device=device):
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in batch.values())


@pytest.mark.parametrize("device", DEVICES)
def test_a_loop_beside_a_slow_step_resumes_where_it_was(data, device):
    loader, batches = wdsload.load(data / "uint16", 6, device=device), []
    for batch in itertools.islice(loader, 40):
        batches.append(batch)
        time.sleep(0.002)
    resumed = wdsload.load(data / "uint16", 6, device=device)
    resumed.load_state_dict(loader.state_dict())
    expected = list(wdsload.load(data / "uint16", 6))
    torch.testing.assert_close([*batches, *resumed], expected, rtol=0, atol=0, check_device=False)


@needs_gpu
def test_batches_are_right_while_the_gpu_lags_far_behind_on_changing_streams(tmp_path):
    wdsgen.write_tokens(np.random.default_rng(0).integers(65_536, size=4_000_000), tmp_path, seq_len=512)
    streams, sums = [torch.cuda.Stream() for _ in range(3)], []
    loop = iter(wdsload.load(tmp_path, 16, device="cuda"))
    for step in itertools.count():
        with torch.cuda.stream(streams[step // 5 % 3]):
            torch.cuda._sleep(5_000_000)
            if (batch := next(loop, None)) is None:
                break
            sums.append((batch["input_ids"] * batch["targets"]).sum(0))
    torch.cuda.synchronize()
    expected = [(batch["input_ids"] * batch["targets"]).sum(0) for batch in wdsload.load(tmp_path, 16)]
    torch.testing.assert_close(sums, expected, rtol=0, atol=0, check_device=False)


def test_a_default_device_changes_nothing(data, tmp_path):
    model, expected = torch.nn.Embedding(51, 51), list(wdsload.load(data / "docs", 6))
    wdsgen.write_teacher(data / "docs", tmp_path / "a", model=model, device="cpu", draws=4)
    with torch.device("meta"):
        batches = list(wdsload.load(data / "docs", 6, device="cpu"))
        wdsgen.write_teacher(data / "docs", tmp_path / "b", model=model, device="cpu", draws=4)
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")


def test_a_device_that_is_not_there_is_refused_at_load(data):
    with pytest.raises(wdsload.OptionError, match="GPUs"):
        wdsload.load(data / "docs", 4, device="cuda:99")


def test_full_windows_and_pairs_travel_in_their_stored_type(tmp_path, monkeypatch):
    sent, receive = [], Feeder.receive
    monkeypatch.setattr(Feeder, "receive", lambda feeder, one: sent.append(dict(one.batch)) or receive(feeder, one))
    wdsgen.write_qa(numbered_pages({"en": 8}), tmp_path / "qa", tokenizer="bytes")
    for data in (counting_windows(tmp_path / "windows", 8), tmp_path / "qa"):
        assert list(wdsload.load(data, 4, device="cpu"))
    assert {batch[key].itemsize for batch in sent for key in batch if key.endswith(("input_ids", "targets"))} == {2}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", [{"top_k": 8}, {"draws": 8}, {"dense": True}])
def test_a_teacher_on_a_device_stores_its_own_logprobs_and_the_same_bytes_twice(data, tmp_path, device, dtype, form):
    torch.manual_seed(0)
    table = 3 * torch.randn(51, 3001)
    table[:, 1::3] = -torch.inf
    model = torch.nn.Embedding.from_pretrained(table.to(dtype))
    for name in "ab":
        wdsgen.write_teacher(data / "docs", tmp_path / name, model=model, device=device, **form)
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")
    (batch,) = wdsload.load(tmp_path / "a", 50, device=device)
    real, logits = batch["targets"] != -100, model(batch["input_ids"])
    expected = logits[real].double().log_softmax(-1).clamp(min=-1e4).float()
    if "dense" in form:
        torch.testing.assert_close(batch["teacher_logits"][real], expected, atol=1e-3, rtol=1e-3)
    else:
        own = expected.gather(-1, batch["teacher_ids"][real])
        torch.testing.assert_close(batch["teacher_logprobs"][real], own, atol=0.016, rtol=0)
        assert "draws" in form or torch.equal(own, expected.topk(8).values)
    assert abs(wdsload.distillation_loss(logits, batch, 2.0)) < 0.01 < wdsload.distillation_loss(2 * logits, batch, 2.0)
