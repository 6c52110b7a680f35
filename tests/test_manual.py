"""The notebooks and the manual's examples run."""

import re
from pathlib import Path
from types import ModuleType

import nbformat
import pytest
from nbclient import NotebookClient

import moejax

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if "```python" in page.read_text("utf-8")
]


@pytest.mark.notebook
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_at_reduced_size(path, corpus, monkeypatch):
    monkeypatch.setenv("MOEJAX_QUICK", "1")
    monkeypatch.setenv("MOEJAX_CORPUS", str(corpus))
    notebook = nbformat.read(path, 4)
    assert "image/png" in str(notebook), "a notebook is committed with its outputs"
    assert "image/png" in str(NotebookClient(notebook, timeout=300).execute())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.slow
def test_the_examples_of_a_page_run(page, corpus, tmp_path, monkeypatch):
    (tmp_path / "recordings").symlink_to(corpus)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    assert names["moejax"] is moejax


def test_the_api_pages_cover_every_public_package():
    documented = re.findall(
        r"^::: (\S+)", "".join(page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md")), re.M
    )
    packages = [name for name in moejax.__all__ if isinstance(getattr(moejax, name), ModuleType)]
    assert {"moejax", *(f"moejax.{name}" for name in packages)} <= set(documented)


def test_the_citation_file_has_the_packages_version():
    assert f"\nversion: {moejax.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
