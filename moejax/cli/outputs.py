"""Refusing an output path that would destroy something."""

from pathlib import Path

from moejax.serialization.files import is_model_file
from moejax.speech.audio import AUDIO_SUFFIXES
from moejax.speech.corpus_files import LABEL_SUFFIXES, PREDICTED_SUFFIX


def is_recordings(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in AUDIO_SUFFIXES


def check_not_input(output: Path, *inputs: Path | None) -> None:
    """Raise if `output` is one of `inputs`, or a recording or label file among them."""
    if not output.is_file():
        return
    is_corpus_file = output.suffix.lower() in (*LABEL_SUFFIXES, ".mlf", *AUDIO_SUFFIXES) and not output.stem.endswith(
        PREDICTED_SUFFIX
    )
    for path in (path for path in inputs if path is not None and path.exists()):
        is_inside = is_recordings(path) and output.resolve().is_relative_to(
            (path if path.is_dir() else path.parent).resolve()
        )
        if output.samefile(path) or (is_corpus_file and is_inside):
            raise ValueError(f"{output} is an input; choose another name for the output.")


def check_model_output(output: Path, *inputs: Path | None) -> None:
    """Raise unless a model may be written to `output`. A model replaces only a model."""
    check_not_input(output, *inputs)
    if output.is_dir():
        raise ValueError(f"{output} is a directory; -o names the model file.")
    if output.is_file() and output.stat().st_size and not is_model_file(output):
        raise ValueError(f"{output} exists and is not a moejax model; delete it or choose another name.")


def check_table_output(output: Path, *inputs: Path | None) -> None:
    """Raise unless predictions may be written to `output`."""
    check_not_input(output, *inputs)
    if output.is_dir():
        raise ValueError(f"{output} is a directory; -o names the file.")
    if output.is_file() and is_model_file(output):
        raise ValueError(f"{output} is a moejax model; choose another name for the predictions.")
