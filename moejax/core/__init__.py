"""The batch record, the solver protocol and `solve`, which every model family builds on."""
