"""Model files: an explicit schema, its encoding, and migrations from earlier versions."""
