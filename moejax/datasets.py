"""The classic vowel data sets."""

from moejax.data.datasets import peterson_barney, read_hillenbrand, read_peterson_barney

__all__ = ["peterson_barney", "read_hillenbrand", "read_peterson_barney"]
