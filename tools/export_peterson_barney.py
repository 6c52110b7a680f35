"""Write moejax/data/peterson_barney.csv from Praat's built-in table. It needs pandas and praat-parselmouth."""

import io
from pathlib import Path

import pandas as pd
from parselmouth.praat import call

table = pd.read_csv(io.StringIO(call(call("Create formant table (Peterson & Barney 1952)"), "List", False)), sep="\t")
pd.DataFrame(
    {
        "speaker": table.Speaker,
        "category": table.Type.map({"m": "man", "w": "woman", "c": "child"}),
        "vowel": table.Vowel.str.upper(),
        **{f"f{i}": table[f"F{i}"] for i in range(4)},
    }
).to_csv(Path(__file__).parents[1] / "moejax/data/peterson_barney.csv", index=False)
