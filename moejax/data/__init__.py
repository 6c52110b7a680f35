"""Tables, data sets and speaker splits."""
