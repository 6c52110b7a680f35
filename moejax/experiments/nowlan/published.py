"""The paper's figures."""

import numpy as np

INPUTS = ("formants", "speaker", "category", "category+range", "range")
SYSTEMS = ("mixture", "network")

#: Table 1 and footnote 2: the experts, their hidden units, the gate's hidden units, and the single network's.
ARCHITECTURES = {
    "formants": (20, 4, 10, 50),
    "speaker": (10, 25, 0, 150),
    "category": (10, 25, 0, 60),
    "category+range": (10, 25, 5, 150),
    "range": (10, 25, 5, 80),
}
#: Tables 2 and 4: the percent error and its standard error, for the mixture and for the single network.
ERRORS = {
    (2, "formants"): ((13.9, 0.9), (21.8, 0.6)),
    (2, "speaker"): ((4.6, 0.7), (6.2, 0.6)),
    (2, "category"): ((13.0, 0.4), (15.4, 0.3)),
    (2, "category+range"): ((5.6, 0.6), (13.1, 1.0)),
    (2, "range"): ((11.6, 0.9), (13.5, 0.4)),
    (4, "formants"): ((15.1, 0.9), (23.3, 1.2)),
    (4, "speaker"): ((6.4, 1.3), (np.nan, np.nan)),
    (4, "category"): ((13.5, 0.6), (18.4, 1.1)),
    (4, "category+range"): ((6.2, 0.9), (16.1, 1.0)),
    (4, "range"): ((12.8, 0.9), (16.2, 0.8)),
}
#: Table 3: the percentage of the men, women, children and all speakers that each expert took.
SPEAKERS_BY_EXPERT = {
    5: (84.4, 17.8, 0.0, 42.7),
    9: (0.0, 28.6, 86.7, 28.0),
    8: (3.1, 42.9, 0.0, 17.3),
    7: (9.4, 7.1, 6.7, 8.0),
    4: (3.1, 3.6, 0.0, 2.7),
    0: (0.0, 0.0, 6.7, 1.3),
}
#: The test speakers of each category in table 4, and in its new-speaker row.
TEST_SPEAKERS = {"man": 4, "woman": 3, "child": 3}
NEW_SPEAKERS = {"man": 2, "woman": 2, "child": 1}
FRONT_VOWELS = ("IY", "IH", "EH", "AE")
