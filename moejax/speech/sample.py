"""Fetching NLTK's sample of TIMIT."""

import os
from pathlib import Path

lazy import pooch

SAMPLE_URL = "https://raw.githubusercontent.com/nltk/nltk_data/gh-pages/packages/corpora/timit.zip"
SAMPLE_HASH = "md5:34c047c4749a811287f2c652104d7849"
SAMPLE_TERMS = (
    "NLTK's sample of TIMIT (Garofolo et al.) is © 1993 the Linguistic Data Consortium, under the Creative "
    "Commons Attribution-NonCommercial-ShareAlike licence: it is for non-commercial use only."
)


def fetch_sample(url: str = SAMPLE_URL, checksum: str = SAMPLE_HASH) -> Path:
    """Download NLTK's TIMIT sample (22 MB) once, verify it, and return its directory. It is for non-commercial use."""
    cache_directory = Path(os.environ.get("MOEJAX_CACHE") or pooch.os_cache("moejax"))
    try:
        pooch.retrieve(url, checksum, "timit.zip", cache_directory, pooch.Unzip(extract_dir="sample"))
    except (OSError, ValueError) as error:
        raise OSError(
            f"Could not fetch the TIMIT sample ({type(error).__name__}). Download and unzip {url} yourself, "
            "or use any directory of aligned recordings, and pass it as corpus=."
        ) from error
    return cache_directory / "sample" / "timit"
