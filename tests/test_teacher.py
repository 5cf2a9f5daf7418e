import json
import os

import numpy as np
import pytest
from corpora import BERT, GPT2, files_of, hub_tokenizer, manifest_of, real_texts, stored_samples

import wdsgen
import wdsload

torch = pytest.importorskip("torch")

VOCAB = 50
DISTILGPT2 = "distilbert/distilgpt2"
TABLE = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)) * 2


def next_in_line(ids, size=VOCAB):
    """A teacher whose top id is the input plus one."""
    return 9.0 * torch.nn.functional.one_hot((ids + 1) % size, size)


def bigram(ids):
    return TABLE[ids]


def counting_documents(count=40):
    generator = np.random.default_rng(0)
    return [(generator.integers(VOCAB) + np.arange(generator.integers(2, 30))) % VOCAB for _ in range(count)]


@pytest.fixture
def docs(tmp_path, small_blocks):
    wdsgen.write_docs(counting_documents(), tmp_path / "docs", vocab_size=VOCAB)
    return tmp_path / "docs"


@pytest.fixture
def windows(tmp_path, small_blocks):
    wdsgen.write_tokens(np.arange(300) % VOCAB, tmp_path / "windows", seq_len=16, val_fraction=0.2)
    return tmp_path / "windows"


def assert_top_ids_are_the_targets(loader):
    count = 0
    for batch in loader:
        top = batch["teacher_logits"].argmax(-1) if "teacher_logits" in batch else batch["teacher_ids"][..., 0]
        targets = batch["targets"] if "targets" in batch else batch["labels"][:, 1:]
        real = targets != -100
        assert torch.equal(top[:, : targets.shape[1]][real], targets[real])
        count += int(real.sum())
    assert count > 20


@pytest.mark.parametrize("form", [{"top_k": 3}, {"dense": True}, {"draws": 8}])
def test_the_teacher_lines_up_through_cropping_padding_and_mixtures(tmp_path, docs, windows, form):
    for name, source in (("d", docs), ("w", windows)):
        wdsgen.write_teacher(source, tmp_path / name, model=next_in_line, **form)
        wdsgen.verify(tmp_path / name)
    for layout in ("shifted", "hf"):
        for name, options in [
            ("w", {"last_batch": "pad"}),
            ("w", {"seq_len": 5, "padding_side": "left"}),
            ("w", {"seq_len": 7, "random_offset": True, "split": "validation", "epochs": 3}),
            ("d", {"max_length": 8, "padding_side": "left"}),
            ("d", {"group_by_length": True, "pad_to_multiple_of": 8}),
        ]:
            assert_top_ids_are_the_targets(wdsload.load(tmp_path / name, 4, layout=layout, **options))
    assert_top_ids_are_the_targets(wdsload.load(dict.fromkeys("ab", tmp_path / "d"), 4, weights={"a": 1, "b": 3}))
    assert "teacher_ids" not in wdsload.load(tmp_path / "w", 4, teacher=False).batch_at(0)


def dense_kl(student, batch, temperature):
    real = batch["targets"] != -100
    teacher = (bigram(batch["input_ids"])[real] / temperature).log_softmax(-1)
    return (teacher.exp() * (teacher - (student[real] / temperature).log_softmax(-1))).sum(-1).mean()


def loss_and_gradient(loss, batch, temperature):
    generator = torch.Generator().manual_seed(1)
    student = torch.randn(*batch["input_ids"].shape, VOCAB, generator=generator, requires_grad=True)
    (value := loss(student, batch, temperature)).backward()
    return value.item(), student.grad


@pytest.mark.parametrize("form", [{"top_k": VOCAB, "temperature": 0.5}, {"dense": True}])
@pytest.mark.parametrize("temperature", [0.5, 1, 2, 4])
def test_with_the_whole_vocabulary_loss_and_gradient_equal_dense_kl(tmp_path, docs, form, temperature):
    wdsgen.write_teacher(docs, tmp_path / "out", model=bigram, **form)
    batch = wdsload.load(tmp_path / "out", 50, last_batch="pad").batch_at(0)
    (value, gradient), (expected, wanted) = (
        loss_and_gradient(loss, batch, temperature) for loss in (wdsload.distillation_loss, dense_kl)
    )
    assert value == pytest.approx(expected, rel=5e-4)
    assert (gradient - wanted).norm() < 1e-3 * wanted.norm()
    assert not gradient[batch["targets"] == -100].any()


@pytest.mark.parametrize("temperature", [1, 2, 4])
def test_top_k_loss_is_the_kl_with_one_class_for_the_tail(tmp_path, docs, temperature):
    wdsgen.write_teacher(docs, tmp_path / "out", model=bigram, top_k=5)
    batch = wdsload.load(tmp_path / "out", 40).batch_at(0)

    def oracle(student, batch, temperature):
        real = batch["targets"] != -100
        logits = bigram(batch["input_ids"])[real]
        p, q = ((x / temperature).softmax(-1).gather(-1, logits.topk(5).indices) for x in (logits, student[real]))
        p, q = (torch.cat([x, 1 - x.sum(-1, keepdim=True)], -1) for x in (p, q))
        return (p * (p / q).log()).sum(-1).mean()

    (value, gradient), (expected, wanted) = (
        loss_and_gradient(loss, batch, temperature) for loss in (wdsload.distillation_loss, oracle)
    )
    assert value == pytest.approx(expected, rel=2e-3)
    assert (gradient - wanted).norm() < 0.01 * wanted.norm()
    with pytest.raises(wdsload.OptionError, match="serves the temperatures 1, 2, 4, not 3"):
        wdsload.distillation_loss(torch.zeros_like(gradient), batch, 3)


@pytest.mark.parametrize("temperature", [1, 4])
def test_the_mean_gradient_of_draws_converges_to_dense_kl(tmp_path, temperature):
    wdsgen.write_tokens(np.full(20_001, 7), tmp_path / "same", seq_len=1000, vocab_size=VOCAB)
    wdsgen.write_teacher(tmp_path / "same", tmp_path / "out", model=bigram, draws=4)
    batch, errors = wdsload.load(tmp_path / "out", 20).batch_at(0), []
    for positions in (1, 1000):
        part = {key: value[:, :positions] if value.shape[1:2] == (1000,) else value for key, value in batch.items()}
        gradients = []
        for loss in (wdsload.distillation_loss, dense_kl):
            logits = torch.linspace(-1, 1, VOCAB, requires_grad=True)
            loss(logits.expand(20, positions, VOCAB), part, temperature).backward()
            gradients.append(logits.grad)
        errors.append(((gradients[0] - gradients[1]).norm() / gradients[1].norm()).item())
    assert errors[1] < min(0.05, errors[0] / 10)


def test_the_loss_counts_only_response_positions_in_both_layouts(tmp_path):
    record = {"input_ids": [1, 2, 3, 4, 5], "y": [-100, -100, -100, 4, 5]}
    wdsgen.write_docs([record], tmp_path / "docs", labels_field="y", vocab_size=VOCAB)
    wdsgen.write_teacher(tmp_path / "docs", tmp_path / "out", model=bigram, top_k=8)
    for layout in ("shifted", "hf"):
        _, gradient = loss_and_gradient(
            wdsload.distillation_loss, wdsload.load(tmp_path / "out", 1, layout=layout).batch_at(0), 1
        )
        assert gradient[0].any(-1).nonzero().flatten().tolist() == [2, 3]


def test_a_vocabulary_of_256000_and_impossible_tokens_work(tmp_path):
    wdsgen.write_tokens(np.arange(255_960, 256_000), tmp_path / "ids", seq_len=8)
    wdsgen.write_teacher(tmp_path / "ids", tmp_path / "out", model=lambda ids: next_in_line(ids, 256_000).log())
    loader = wdsload.load(tmp_path / "out", 5)
    assert_top_ids_are_the_targets(loader)
    student = torch.zeros(5, 8, 256_000, requires_grad=True)
    (loss := wdsload.distillation_loss(student, loader.batch_at(0))).backward()
    assert loss.item() == pytest.approx(np.log(256_000), rel=1e-4)
    assert student.grad.isfinite().all()


def test_a_teacher_sees_each_packed_document_alone_when_asked(tmp_path):
    wdsgen.write_tokens(counting_documents(), tmp_path / "packed", seq_len=40, pack="best-fit", vocab_size=VOCAB)

    def tells_position(ids):
        return next_in_line(torch.arange(ids.shape[1]).expand_as(ids) - 1)

    wdsgen.write_teacher(tmp_path / "packed", tmp_path / "out", model=tells_position, top_k=1, documents_alone=True)
    batch = wdsload.load(tmp_path / "out", 99, extra_keys=["position_ids"]).batch_at(0)
    real = batch["targets"] != -100
    assert torch.equal(batch["teacher_ids"][..., 0][real], batch["position_ids"][real])


def test_a_failed_run_goes_on_and_tasks_merge_to_the_same_bytes(tmp_path, docs, monkeypatch):
    monkeypatch.setattr("wdsgen.teacher.work.MIN_UNIT_POSITIONS", 100)
    calls = []

    def teacher(ids):
        calls.append(ids)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return bigram(ids)

    with pytest.raises(KeyboardInterrupt):
        wdsgen.write_teacher(docs, tmp_path / "again", model=teacher, draws=5)
    assert wdsgen.write_teacher(docs, tmp_path / "again", model=teacher, draws=5).units_kept == 2
    wdsgen.write_teacher(docs, tmp_path / "whole", model=teacher, draws=5)
    for task in range(3):
        wdsgen.write_teacher(docs, tmp_path / "parts", model=teacher, draws=5, task=(task, 3))
    wdsgen.merge(tmp_path / "parts", tmp_path / "parts")
    assert files_of(tmp_path / "again") == files_of(tmp_path / "whole") == files_of(tmp_path / "parts")


def padded_logits(documents, side="right", width=30):
    logits = torch.zeros(len(documents), width, VOCAB)
    for row, ids in zip(logits, documents, strict=True):
        own = next_in_line(torch.as_tensor(ids, dtype=torch.int64))
        row[slice(len(own)) if side == "right" else slice(width - len(own), None)] = own
    return logits


@pytest.mark.parametrize(
    ("suffix", "side", "options"),
    [
        ("pt", "right", {"max_length": 8}),
        ("npy", "left", {"max_length": 8, "overflow": "truncate"}),
        ("safetensors", "left", {"val_fraction": 0.3}),
    ],
)
def test_imported_rows_match_records_empty_and_cut_ones_allowed_for(tmp_path, cli, suffix, side, options):
    documents, file = [[], *counting_documents(20), [], *counting_documents(5)], tmp_path / f"logits.{suffix}"
    wdsgen.write_docs(documents, tmp_path / "docs", vocab_size=VOCAB, **options)
    logits = padded_logits(documents, side)
    if suffix == "safetensors":
        pytest.importorskip("safetensors.torch").save_file({"logits": logits.bfloat16()}, file)
    else:
        torch.save(logits.half(), file) if suffix == "pt" else np.save(file, logits.numpy())
    output = cli("teacher", tmp_path / "docs", "-o", tmp_path / "out", "--logits", file, "--logits-padding-side", side)
    assert "Teacher's loss on the next token: 0.006" in output
    assert_top_ids_are_the_targets(wdsload.load(tmp_path / "out", 4))


def test_a_few_positions_are_no_evidence_of_a_shift(tmp_path):
    wdsgen.write_docs([[5, 6, 7, 8]], tmp_path / "docs", vocab_size=10)
    logits = torch.zeros(1, 4, 10)
    logits[0, [0, 1], [7, 8]] = 2  # What a poor teacher does by chance.
    torch.save(logits, tmp_path / "logits.pt")
    wdsgen.write_teacher(tmp_path / "docs", tmp_path / "out", logits=tmp_path / "logits.pt", top_k=1)
    assert wdsload.load(tmp_path / "out", 1).batch_at(0)["teacher_ids"][0, :2, 0].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda logits: logits[1:], "39 rows"),
        (lambda logits: logits[:, :20], "20 positions"),
        (lambda logits: logits[..., :40], "logits for 40 ids"),
        (lambda logits: logits[0], "shape"),
        (lambda logits: logits.roll(1, 1), "shifted: row t predicts token t "),
        (lambda logits: logits.roll(-1, 1), r"shifted: row t predicts token t \+ 2"),
        (lambda logits: logits.flip(0), "another order"),
        (lambda logits: logits * torch.nan, "NaN"),
        (lambda logits: "missing.pt", "missing.pt does not exist"),
    ],
)
def test_logits_that_do_not_fit_are_refused(tmp_path, docs, change, message):
    with pytest.raises(wdsload.WdsError, match=message):
        wdsgen.write_teacher(docs, tmp_path / "out", logits=change(padded_logits(counting_documents())))
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_logits_padded_on_the_other_side_are_refused_and_a_poor_teacher_is_not(tmp_path, docs):
    with pytest.raises(wdsload.InputError, match="--logits-padding-side left"):
        wdsgen.write_teacher(docs, tmp_path / "out", logits=padded_logits(counting_documents(), "left"))
    noise = torch.randn(40, 30, VOCAB, generator=torch.Generator().manual_seed(0)) * 3
    assert wdsgen.write_teacher(docs, tmp_path / "out", logits=noise).manifest.content.teacher.width == VOCAB


def sparse_logits(path, shape):
    """A file of bfloat16 zeros that takes no room. Returns where the values end."""
    size_bytes = 2 * int(np.prod(shape))
    if path.suffix == ".safetensors":
        header = (
            json.dumps({"x": {"dtype": "BF16", "shape": shape, "data_offsets": [0, size_bytes]}}).encode().ljust(248)
        )
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(path, 256 + size_bytes)
        return 256 + size_bytes
    if not hasattr(torch.serialization, "skip_data"):
        pytest.skip("This torch cannot save a tensor without its values")
    with torch._subclasses.FakeTensorMode():
        logits = torch.empty(shape, dtype=torch.bfloat16)
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save({"logits": logits}, path)
    return torch._C.PyTorchFileReader(str(path)).get_record_offset("data/0") + size_bytes


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_logits_larger_than_memory_are_read(tmp_path, suffix):
    from wdsgen.teacher.tensor_files import map_logits

    path = tmp_path / f"logits.{suffix}"
    rows = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 21
    end = sparse_logits(path, [rows, 1024, 1024])
    with open(path, "r+b") as file:
        file.seek(end - 2)
        file.write(b"\x80\x3f")
    logits = map_logits(str(path))
    path.unlink()
    assert (logits.shape, logits.dtype) == ((rows, 1024, 1024), torch.bfloat16)
    assert logits[-1, -1, -2:].tolist() == [0, 1]


def test_a_cut_safetensors_file_is_refused(tmp_path, docs):
    path = tmp_path / "logits.safetensors"
    os.truncate(path, sparse_logits(path, [40, 30, VOCAB]) - 1)
    with pytest.raises(wdsload.InputError, match="plain tensors .* cut"):
        wdsgen.write_teacher(docs, tmp_path / "out", logits=path)


def test_a_pickled_object_is_never_loaded(tmp_path, docs):
    torch.save(json.JSONDecoder, tmp_path / "code.pt")
    with pytest.raises(wdsload.InputError, match="plain tensors"):
        wdsgen.write_teacher(docs, tmp_path / "out", logits=tmp_path / "code.pt")


def test_distilgpt2_is_stored_small_and_true(tmp_path, cli):
    transformers = pytest.importorskip("transformers")
    hub_tokenizer(DISTILGPT2), hub_tokenizer(BERT)
    text = real_texts()[1][:4000]
    wdsgen.write_tokens([text], tmp_path / "text", seq_len=256, tokenizer=GPT2)
    cli("teacher", tmp_path / "text", "-o", tmp_path / "out", "--model", DISTILGPT2)
    (shard,) = manifest_of(tmp_path / "out")["shards"]
    assert shard["size_bytes"] / shard["num_tokens"] < 145
    assert stored_samples(tmp_path / "out")[0]["teacher_ids.npy"].shape == (256, 64)
    batch = wdsload.load(tmp_path / "out", 1, shuffle=False).batch_at(0)
    with torch.no_grad():
        logprobs = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2)(batch["input_ids"]).logits.log_softmax(
            -1
        )
    own = logprobs.gather(-1, batch["teacher_ids"])
    assert torch.allclose(own, logprobs.topk(64).values, atol=2e-4)
    assert (batch["teacher_logprobs"] - own).abs().max() < 0.02

    wdsgen.write_tokens([text], tmp_path / "bert", seq_len=256, tokenizer=BERT)
    assert "another tokenizer" in cli(
        "teacher", tmp_path / "bert", "-o", tmp_path / "no", "--model", DISTILGPT2, code=1
    )
