"""The work of `moejax align`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from moejax.cli.console import run_with_progress
from moejax.cli.model_input import open_model_input, resolve_speakers
from moejax.cli.outputs import check_table_output
from moejax.cli.recordings import SILENCE_LABELS, write_textgrids
from moejax.cli.sources import Options, Source
from moejax.data.text import MAX_LABEL_BYTES, read_text
from moejax.estimators.labels import find_label_indices
from moejax.execution.distributed import is_writer
from moejax.speech.phones import match_phones
from moejax.training.decoding import check_alignment_size

TRANSCRIPT_SUFFIXES = (".phones", ".lab", ".txt")


def _read_transcripts(source: Source, phones: str | None) -> Iterator[tuple[str, list[str]]]:
    """Yield a name for each recording's transcript, and its phones."""
    if phones is not None:
        if len(source.utterances) > 1:
            raise ValueError(f"--phones is for one recording, but {source.path} holds {len(source.utterances)}.")
        yield "--phones", phones.split()
        return
    directories = {utterance.audio.parent for utterance in source.utterances}
    paths = {(directory, path.name.lower()): path for directory in directories for path in directory.iterdir()}
    for audio in (utterance.audio for utterance in source.utterances):
        candidates = ((audio.parent, audio.stem.lower() + suffix) for suffix in TRANSCRIPT_SUFFIXES)
        if (path := next((paths[key] for key in candidates if key in paths), None)) is None:
            suffixes = ", ".join(TRANSCRIPT_SUFFIXES)
            raise ValueError(f"{audio} has no transcript ({suffixes}) beside it; or pass --phones.")
        yield str(path), read_text(path, MAX_LABEL_BYTES).split()


def _convert_to_units(model: Any, name: str, phones: list[str], n_frames: int) -> tuple[list[str], list[str]]:
    """Return the phones as typed and as the model's units, with silence added at an end that lacks it."""
    matches = match_phones(set(phones), list(model.units_))
    units = [matches.get(phone, phone) for phone in phones]
    find_label_indices(np.array(units, object), model.units_, name)
    if units and (silence := next((label for label in SILENCE_LABELS if label in model.units_), None)):
        before, after = (units[end] not in SILENCE_LABELS for end in (0, -1))
        phones, units = [""] * before + phones + [""] * after, [silence] * before + units + [silence] * after
    check_alignment_size(n_frames, len(units), name)
    return phones, units


def run_align(options: Options) -> None:
    if output := options["output"]:
        check_table_output(output, Path(options["model"]), Path(options["data"]))
    with run_with_progress():
        model_input = open_model_input(options, is_labelled=False)
        model, source = model_input.model, model_input.source
        if getattr(model, "decoder_", None) is None or options["where"]:
            raise ValueError("align needs a model that this version fitted to recordings, and takes no --where.")
        lengths = np.bincount(source.table.utterance)
        typed, transcripts = zip(
            *(
                _convert_to_units(model, name, phones, length)
                for (name, phones), length in zip(
                    _read_transcripts(source, options["phones"]), lengths.tolist(), strict=True
                )
            ),
            strict=True,
        )
        positions = model.align(resolve_speakers(model_input, options), transcripts, source.table.utterance)
    segments = positions + np.repeat(np.cumsum([0, *map(len, typed[:-1])]), lengths)
    if is_writer():
        write_textgrids(source, "aligned", pd.Series(np.concatenate(typed)[segments]), pd.Series(segments), output)
