"""The notes that explain a root, or a default limit that stopped growth."""

import numpy as np
import pandas as pd
import pytest

STEP_TABLE = pd.DataFrame({"x": np.arange(60) / 7, "y": (np.arange(60) >= 30).astype(int)})


@pytest.mark.parametrize(
    ("frame", "options", "cause"),
    [
        (STEP_TABLE, {"min_leaf": 31}, "min_leaf=31"),
        (STEP_TABLE, {"min_split": 61}, "min_split=61"),
        (STEP_TABLE, {"monotone": {"x": -1}}, "monotone"),
        (STEP_TABLE.assign(y=np.arange(60) % 3 == 0), {"min_gain": 0.4}, "min_gain=0.4"),
        (STEP_TABLE.assign(x=1.5), {}, "no feature has two values"),
    ],
)
def test_root_note_names_cause(db, frame, options, cause):
    [note] = [note for note in db.train(frame, "y", **options).notes if "only a root" in note]
    assert cause in note
    assert ("min_leaf" in note) == ("min_leaf" in options)


def test_only_default_limit_gets_note(db):
    bits = np.arange(1600)[:, None] >> np.arange(4) & 1
    frame = pd.DataFrame(bits, columns=list("abcd")).assign(y=bits @ [8.0, 4.0, 2.0, 1.0] + 0.5)
    [note] = db.train(frame, "y", algorithm="chaid").notes
    assert note == "Growth stopped at the default max_depth=3 in 8 impure leaves, with 100% of the rows."
    assert not db.train(frame, "y", algorithm="chaid", max_depth=3).notes
