"""Text that a spreadsheet would compute, and how it is written so that none does."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.types import Array

FORMULA = r"\s*[=+\-@]|[\t\r]"  # what makes a spreadsheet compute a cell
NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


def as_plain_text(labels: Any) -> Array:
    """Labels as text. One that a spreadsheet would take for a formula, such as =1+1, gets an apostrophe in front."""
    texts = pd.Series(np.asarray(labels, object)).map(str, na_action="ignore").astype(object)
    risky = texts.str.match(FORMULA, na=False) & ~texts.str.fullmatch(NUMBER, na=False)
    return texts.mask(risky, "'" + texts[risky]).to_numpy()
