"""One module per paper: settings in, a DataFrame of runs out."""
