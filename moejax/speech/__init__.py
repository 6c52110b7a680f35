"""Corpora, alignments, phone sets and the acoustic front end."""

lazy from moejax.speech.alignments import read_alignment
lazy from moejax.speech.corpus import index_corpus
lazy from moejax.speech.frames import load_frames
lazy from moejax.speech.metrics import compute_phone_error_rate
lazy from moejax.speech.phones import map_phones
lazy from moejax.speech.sample import fetch_sample

__all__ = ["compute_phone_error_rate", "fetch_sample", "index_corpus", "load_frames", "map_phones", "read_alignment"]
