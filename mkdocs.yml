# Built with Zensical: zensical build --strict
site_name: moejax
site_description: Mixtures of experts, Gaussian-mixture networks and speaker adaptation in JAX
theme:
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - index.md
  - Tutorials:
      - tutorials/jax.md
      - tutorials/phonetics.md
      - tutorials/statistics.md
  - Guides:
      - functional.md
      - models.md
      - regression.md
      - speech.md
      - data.md
      - migrating.md
      - scaling.md
  - Results:
      - benchmarks.md
      - reproduction.md
      - scoring.md
  - API:
      - api/moejax.md
      - api/gmm.md
      - api/moe.md
      - api/adaptation.md
      - api/speech.md
      - api/other.md
  - About:
      - glossary.md
      - references.md
      - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
  - toc:
      permalink: true

extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@4/tex-chtml.js

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: public  # The members of a module are those in its __all__.
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # Static analysis does not see the fields of a pytree_dataclass.
