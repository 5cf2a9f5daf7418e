"""The writers of windows, documents and QA pages."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from wdsgen.encoding import DocumentEncoder
from wdsgen.inputs.discovery import discover, spooled
from wdsgen.inputs.files import InputFile, Opener
from wdsgen.inputs.records import Piece
from wdsgen.inputs.units import hold_out_tail, plan_units
from wdsgen.jobs import Job, UnitResult, job_id, open_output, run_job, task_of
from wdsgen.locations import absolute
from wdsgen.output.publication import joined_content
from wdsgen.preparation import is_whole_text, make_content, make_encoder, tokenized_copy
from wdsgen.runs import id_dtype
from wdsgen.settings import RunSettings, Settings, refuse, writer_settings
from wdsgen.summary import Summary
from wdsgen.tokenizing.encoder import Encoder
from wdsgen.tokenizing.threads import no_library_threads
from wdsgen.work.input_work import InputWork
from wdsgen.work.recipe import Recipe
from wdsload.errors import InputError
from wdsload.format.manifest import Content, Kind
from wdsload.storage import Location
from wdsload.threads import available_cores


def write_tokens(inputs: Any, output: Location, *, seq_len: int, tokenizer: Any = None, **options: Any) -> Summary:
    """Write windows of `seq_len + 1` tokens.

    `inputs` is a path, folder, glob, brace pattern or URL, a list of those, an iterable of texts, records or token
    lists, an array of ids, a Hugging Face dataset, or a dict of any of these by split. `options` are the flags of
    `wdsgen tokens`, with underscores.
    """
    refuse(seq_len is None, "Give --seq-len.")
    return _write("windows", inputs, output, tokenizer, {**options, "seq_len": seq_len})


def write_docs(inputs: Any, output: Location, *, tokenizer: Any = None, **options: Any) -> Summary:
    """Write one sample for each document. It takes the inputs of `write_tokens` and the flags of `wdsgen docs`."""
    return _write("documents", inputs, output, tokenizer, options)


def write_qa(inputs: Any, output: Location, *, tokenizer: Any = None, **options: Any) -> Summary:
    """Write one sample for each page of question-answer pairs, from files or records. See `wdsgen qa --help`."""
    return _write("qa", inputs, output, tokenizer, options)


def _write(kind: Kind, inputs: Any, output: Location, tokenizer: Any, options: dict[str, Any]) -> Summary:
    started = time.monotonic()
    settings, run = writer_settings(kind, options)
    with contextlib.closing(Opener(settings, run.access())) as opener:
        files, skipped = discover(inputs, opener, os.fspath(output), for_qa=kind == "qa")
        is_live = any(file.source is not None for file in files)
        refuse(
            is_live and (run.task or run.executor or run.scheduler),
            "A pipe or a Python object cannot be shared between machines. Save it to files first.",
        )
        routes = [(file.name, file.split) for file in files]
        if run.executor or run.scheduler:
            files = [dataclasses.replace(file, location=absolute(file.location)) for file in files]
        with open_output(output, run) as publication, no_library_threads():
            old, scratch = publication.existing, os.path.dirname(publication.destination.scratch_file())
            files = [spooled(f, scratch) if tokenizer == "chars" or f.format == "tokens" else f for f in files]
            encoder = make_encoder(kind, tokenizer, files, opener, old.content if old else None)
            content = make_content(kind, settings, encoder, old.content if old else None)
            if old:
                joined_content(old.content, _settled(content, 0), f"{publication.destination.name} and the new data")

            # Parts written on different machines must agree without sharing paths or times.
            shared = job_id(settings, content, encoder and encoder.identity(), [_portable(f) for f in files])
            here = [(os.path.abspath(file.name), file.version) for file in files]
            manifest = publication.begin(job_id(shared, here, run.task, run.append, os.urandom(8) if is_live else None))
            result, num_kept = UnitResult(), 0
            if manifest is None:
                pieces, by_hash = _pieces(files, opener, encoder, content, run, scratch)
                recipe = Recipe(settings, content, encoder, run.access(), old.fingerprint if old else "", by_hash)
                recipe = recipe.packed(publication) if run.executor or run.scheduler else recipe
                units = [InputWork(recipe, unit) for unit in plan_units(pieces, opener, cut_files=kind != "qa")]
                stays_here = any(piece.file.source is not None for piece in pieces)
                job = Job(
                    units, content.compression, settings.shard_size, "B", stays_here, bool(encoder and encoder.is_slow)
                )
                result, num_kept = run_job(job, publication, run)
                if not run.task and (problem := _problem_with(result, settings, files)):
                    publication.destination.remove(publication.folder)
                    raise InputError(problem)
                manifest = publication.publish(
                    _settled(content, result.highest_id),
                    result.shards,
                    num_records=result.num_records,
                    counts=result.counts,
                    definition=encoder.definition if encoder else None,
                    task=task_of(shared, run),
                )
    seconds = time.monotonic() - started
    return Summary(publication.destination.name, manifest, seconds, routes, skipped, result.bad_records, num_kept)


def _portable(file: InputFile) -> tuple[Any, ...]:
    return os.path.basename(file.name), file.size_bytes, file.format, file.split, file.language


def _pieces(
    files: Sequence[InputFile],
    opener: Opener,
    encoder: Encoder | None,
    content: Content,
    run: RunSettings,
    scratch: str,
) -> tuple[list[Piece], float]:
    """The pieces to read, and the fraction of documents that their hashes send to validation."""
    fraction = opener.settings.val_fraction or 0.0
    train = [file for file in files if file.split == "train" and file.size_bytes != 0]
    if fraction and content.pack == "concat":
        if len(train) == 1 and encoder and is_whole_text(train[0], opener.settings):
            refuse(
                any(file.split == "validation" for file in files),
                "--val-fraction takes the tail of a single text, and there is validation input too. Leave one out.",
            )
            encode = DocumentEncoder(encoder, content.vocab_size, content.dtype)
            copy = tokenized_copy(train[0], opener, encode, run.workers or available_cores(), scratch)
            files = [copy if file is train[0] else file for file in files if file.size_bytes != 0]
        if pieces := hold_out_tail(files, opener, fraction):
            return pieces, 0.0
    return [Piece(file) for file in files], fraction


def _settled(content: Content, highest_id: int) -> Content:
    """Ids that come with no tokenizer and no --vocab-size set the type and the size themselves."""
    if content.dtype or content.kind == "qa":
        return content
    size = max(highest_id, content.eos_id or 0) + 1
    return replace(content, vocab_size=size, dtype=id_dtype(size))


def _problem_with(result: UnitResult, settings: Settings, files: Sequence[InputFile]) -> str | None:
    name = files[0].name + (" and the other inputs" if len(files) > 1 else "")
    splits = {shard.split for shard in result.shards}
    if not splits:
        found = ", ".join(
            [*(f"{count:,.0f} {what}" for what, count in result.counts.items() if count), *result.bad_records[:1]]
        )
        return f"{name} gave no sample ({found or 'it is empty'}), so nothing was written. Check the input."
    if settings.val_fraction and (empty := {"train", "validation"} - splits):
        return (
            f"With --val-fraction {settings.val_fraction}, {name} left {min(empty)} empty. Documents and pages go whole"
            " to one side: change the fraction, or make more of them, as --lines does."
        )
    return None
