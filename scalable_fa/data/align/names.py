"""Finding features by name: the columns of a table, the genes of an AnnData, or the labels along a dimension."""

from __future__ import annotations

import numpy as np
import pandas as pd

from scalable_fa.algebra.notes import listing
from scalable_fa.algebra.types import Array
from scalable_fa.data.cf.conventions import plain_labels
from scalable_fa.data.formats.cells import made_unique
from scalable_fa.engine.columns import GAP, UNUSED
from scalable_fa.engine.system.doubts import doubt

FEW_ABSENT = 0.1  # of the features that are needed
MOST_WIDER = 3  # times a model's features. Filtering out rare genes leaves more than a third, and choosing some less
SHARED_ONLY = "Check their spelling, or keep only the features that both have."
WHOLE_ROWS = (
    "A row's total is over masked features too. Give the counts as they were before any features were left out, or "
    "fit again to the features that both have."
)


def are_names(labels: pd.Index | None) -> bool:
    """Whether labels are text. Numbers and dates are positions, which are matched as coordinates are."""
    if labels is None or isinstance(labels, pd.MultiIndex):
        return False
    return labels.inferred_type == "string" or plain_labels(labels).inferred_type == "string"


def find_names(wanted: pd.Index, given: pd.Index) -> Array:
    """Where each wanted name is among the given ones, or `GAP`. Repeats of a name pair off in their order."""
    if wanted.equals(given):
        return np.arange(len(wanted))
    return made_unique(plain_labels(given)).get_indexer(made_unique(plain_labels(wanted)))


def match_names(
    wanted: pd.Index, given: pd.Index, needed: Array, who: str, what: str = "the data", summed: bool = False
) -> Array:
    """For each feature that `who` has, its column in `what`; or else `GAP`, or `UNUSED` if it is not `needed`.

    A few that are needed may be absent, and more are a doubt. So are far more features, if rows are `summed`.
    """
    places = find_names(wanted, given)
    if wanted.equals(given):
        return places
    wanted = plain_labels(wanted)
    given = plain_labels(given)
    _check_repeats(wanted, given, places, needed, f"{who} and {what}")
    absent = needed & (places == GAP)
    if absent.sum() == needed.sum():
        raise ValueError(
            f"The feature names should match: {who} has {listing(wanted[needed])}, and {what} has none of them, but "
            f"{listing(given)}. Give both the same kind of names."
        )
    if absent.sum() > FEW_ABSENT * needed.sum():
        text = about_absent(wanted[absent], needed.sum(), who, what, summed)
        doubt("absent_features", f"{text} They would be gaps.")
    if summed and len(given) > MOST_WIDER * len(wanted):
        doubt(
            "extra_features",
            f"{who} was fitted to totals over {len(wanted):,} features, and those of {what} would be over "
            f"{len(given):,}. Keep only the model's features, or fit again to all, with a mask as feature_weights.",
        )
    return np.where(needed | (places != GAP), places, UNUSED)


def about_absent(absent: pd.Index, count: int, who: str, what: str = "the data", summed: bool = False) -> str:
    """The text that names some absent features, out of `count`. They may be of rows that are `summed` to a total."""
    remedy = WHOLE_ROWS if summed else SHARED_ONLY
    return f"Of the {count:,} features that {who} uses, {what} lacks {len(absent):,}: {listing(absent)}. {remedy}"


def _check_repeats(wanted: pd.Index, given: pd.Index, places: Array, needed: Array, both: str) -> None:
    """A repeated name tells a feature only if both sides have all its repeats, and list the features in one order."""
    if wanted.is_unique and given.is_unique:
        return
    found = places != GAP
    ours = wanted.duplicated(keep=False)
    theirs = given.duplicated(keep=False)
    repeated = wanted[needed & found & (ours | theirs[places])]
    unpaired = wanted[ours & ~found].append(given[theirs & ~np.isin(np.arange(len(given)), places)])
    unclear = repeated[repeated.isin(unpaired)] if (np.diff(places[found]) > 0).all() else repeated
    if len(unclear):
        raise ValueError(
            f"The features of {both} cannot be paired: some labels are repeated ({listing(unclear.unique())}), so "
            "they must be the same and in the same order. Make them unique, as var_names_make_unique() does, before "
            "any are dropped or moved."
        )
