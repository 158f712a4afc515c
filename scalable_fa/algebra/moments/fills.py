"""Finding codes for gaps that nothing declares, such as -9999, 99 or 9.97e36, among the measurements.

A pass finds each feature's extremes. One that could be a code, and stands apart, is taken off and counted. At the end,
`Fills.plain` asks how likely a measurement would be to lie so far out, and just on that value.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.panel import select_columns
from scalable_fa.algebra.types import Array, Storable

# These are hardly ever measurements.
NINES = (-999999, -99999, -9999.9, -9999, -999.99, -999.9, -999, 9999, 9999.9, 99999, 999999)
INTEGER_LIMITS = (-(2**31), -32768, -32767, 32767, 65535, 2**31)
UNMISTAKABLE = np.unique(np.array([*NINES, *INTEGER_LIMITS], np.float32))

# These often are. They are one digit repeated, or a survey's neighbours of the nines, with either sign.
REPEATED = [int(digit * length) for digit in "6789" for length in range(2, 8)]
DECIMALS = [(10**length - 1) / 10**places for length in range(3, 8) for places in (1, 2, 3) if places < length]
NEIGHBOURS = [10**length - less for length in range(2, 8) for less in (2, 3, 4)]
EITHER_SIGN = np.array([8, 9, 9.9, *REPEATED, *DECIMALS, *NEIGHBOURS])
CUSTOMARY = np.unique(np.r_[UNMISTAKABLE, EITHER_SIGN, -EITHER_SIGN, -7, -127, -128].astype(np.float32))
LONG_NINES = (99_999_999, 999_999_999, 9_999_999_999)  # which float32 does not tell from round numbers
LEAST_CODE = 7  # in size

# From this size on, a code is known by its leading digits: round numbers, NetCDF's default and float32's limit.
HUGE = 9e14
HUGE_DIGITS = np.array([1, 1.70141, 2.56, 3.4, 3.402823, 9, 9.9, 9.96921, 9.97, 9.99, 9.999, 9.9999, 10])

# How far a code lies from a feature's other values at the least, in widths of their range.
CUSTOMARY_GAP = 0.5
OTHER_GAP = 12
LEAST_DEVIATIONS = 4  # from their mean; more for a value that is not repeated, or beside few rows
FEW_ROWS = 20
FEWEST_REPEATS = 3  # of a code that is not customary
FALSE_ALARMS = 1e-3  # the chance, in an input with no code, that is allowed for each value
UNMISTAKABLE_ODDS = 1e3  # how much likelier such a value is to be a code than another customary one

MOST_CODES = 4  # at each end of a feature, in one panel
SAMPLED_ROWS = 256
LONG_TAIL = 4  # the range of such a sample, over that of its middle four fifths
FOLDED_WIDTH = 2048  # short rows are laid end to end to this length, along which NumPy compares many at once


@dataclass(frozen=True)
class Fills(Storable):
    """Values that could be codes, and lie beyond the other values of their feature. They may yet be measurements.

    There is an entry for each pair of a feature and a value.

    Attributes
    ----------
    columns, values : the feature and the value
    rows, weights : how many rows hold it, and their weight
    clearances : the distance to the feature's other values; infinite if it has none
    """

    columns: Array
    values: Array
    rows: Array
    weights: Array
    clearances: Array

    def take(self, entries: Array) -> Fills:
        """Some of the entries."""
        return Fills(**{name: vector[entries] for name, vector in vars(self).items()})

    def merge(self, other: Fills) -> Fills:
        """The entries of both sets of rows."""
        return _summed(Fills(**{name: np.r_[vector, getattr(other, name)] for name, vector in vars(self).items()}))

    def reorder(self, order: Array) -> Fills:
        """The entries of the features in `order`, numbered by their places in it."""
        place = np.full(max(order.max(), self.columns.max(initial=0)) + 1, -1)
        place[order] = np.arange(len(order))
        entries = self.take(place[self.columns] >= 0)
        return replace(entries, columns=place[entries.columns])

    def beyond(self, extremes: Array | None) -> Fills | None:
        """The entries that lie outside the `extremes` (2, D) of the other values, or None if none does."""
        if extremes is None:
            return self
        low, high = extremes[:, self.columns]
        clearances = np.fmin(self.clearances, np.maximum(low - self.values, self.values - high))
        kept = clearances > 0
        return replace(self, clearances=clearances).take(kept) if kept.any() else None

    def apart_from(self, extremes: Array) -> tuple[Fills | None, Array]:
        """The entries that stand apart from their features, and the `extremes` (2, D) widened to hold the others."""
        extremes = extremes.copy()
        fills = self.beyond(extremes)
        while fills is not None:
            low, high = extremes[:, fills.columns]
            customary = is_customary(fills.values)
            near = fills.clearances <= np.where(customary, CUSTOMARY_GAP, OTHER_GAP) * (high - low)
            near |= fills.clearances == 1  # the next step of a scale, as where percentages run from 94 to 99
            ordinary = (near & ~((fills.values < 0) & (low >= 0))) | (~customary & (fills.rows < FEWEST_REPEATS))
            if not ordinary.any():
                break
            np.fmin.at(extremes[0], fills.columns[ordinary], fills.values[ordinary])
            np.fmax.at(extremes[1], fills.columns[ordinary], fills.values[ordinary])
            fills = fills.beyond(extremes)
        return fills, extremes

    def others(self, observed: Array, count: Array, mean: Array, squares: Array, extremes: Array) -> Others:
        """What is left of each entry's feature without the entries.

        The arguments give each feature's observed rows, their weight, their mean and their centred sum of squares.
        """
        columns = self.columns
        low, high = extremes[:, columns]
        offsets = self.values - mean[columns]
        with np.errstate(all="ignore"):  # where there are no other rows
            weight = count[columns] - self.total(self.weights)
            offset = -self.total(self.weights * offsets) / weight
            variance = (squares[columns] - self.total(self.weights * offsets**2)) / weight - offset**2
            # Taking off a huge code leaves little but rounding, which the extremes bound.
            centre = np.fmin(np.fmax(mean[columns] + offset, low), high)
            deviation = np.fmin(np.sqrt(np.maximum(variance, 0)), (high - low) / 2)
        return Others(observed[columns] - self.total(self.rows), centre, deviation, low, high)

    def total(self, terms: Array) -> Array:
        """For each entry, the sum of `terms` over the entries of its feature."""
        return np.bincount(self.columns, terms)[self.columns]

    def plain(self, others: Others, trials: float) -> Array:
        """Which entries are plainly codes, if so many features were searched."""
        values = self.values
        sure = is_unmistakable(values)
        customary = is_customary(values)
        with np.errstate(all="ignore"):  # where there are no other rows, or they are constant
            distance = np.abs(values - others.mean)
            clearance = np.fmin(self.clearances, distance)
            reach = np.fmax(distance - clearance, others.deviation)
            width = np.fmax(others.high - others.low, reach)
            across_zero = (values < 0) & (others.low >= 0)
            apart = (clearance > CUSTOMARY_GAP * width) | across_zero
            repeated = self.rows >= FEWEST_REPEATS
            deviations = np.select([others.rows < FEW_ROWS, ~repeated], [20, 6], LEAST_DEVIATIONS)
            far = (distance > deviations * others.deviation) | (across_zero & (sure | (repeated & customary)))

            # The tail is taken to fall as a power, with half the exponent that the other values show.
            log_rows = np.log(np.maximum(others.rows, 1))
            shown = (log_rows - 1) / np.log(np.maximum(reach / others.deviation, 2))
            exponent = np.fmax(shown / 2, others.least_exponent)
            step = np.fmin.reduce(_last_place(np.stack([values, others.low, others.high])))
            so_far = np.minimum(np.maximum(reach, step) / distance, 1) ** exponent
            just_there = np.minimum(step / clearance, 1)
            chance = so_far * just_there ** np.where(customary, self.rows, self.rows - 1)  # any other may fall anywhere
            sure_and_clear = sure & (clearance > 10 * step) & ((clearance > 4 * width) | across_zero)
            odds = np.where(sure_and_clear | (across_zero & customary), UNMISTAKABLE_ODDS, 1)
            unlikely = chance * trials < FALSE_ALARMS * odds

            # Counts that are mostly zero, and the dark pixels of images, do jump to large values.
            bursty = (values > 0) & (others.mean - others.low < 0.6 * others.deviation)
            light_tailed = reach < (2 + np.sqrt(2 * log_rows)) * others.deviation
            remote = (clearance > OTHER_GAP * width) | across_zero
            any_code = repeated & (others.rows >= FEW_ROWS) & remote & light_tailed & ~bursty
            # 8 is a code only beside 9.
            usual_code = customary & (values != 8) & ~(bursty & (values < np.where(repeated, 50, 99)))
            possible = sure_and_clear | ((others.deviation > 0) & (usual_code | any_code))
        return np.where(others.rows > 0, possible & apart & far & unlikely, sure & (self.total(~sure) == 0))


@dataclass(frozen=True)
class Others:
    """For each entry of some `Fills`, the other values of its feature: their number, moments and extremes.

    Their tail is taken to fall at least as fast as the power `least_exponent`.
    """

    rows: Array
    mean: Array
    deviation: Array
    low: Array
    high: Array
    least_exponent: Array | float = 1


def find_fills(
    panel: AnyPanel, ranges: Array | None = None, only_customary: bool = False
) -> tuple[Fills | None, Array]:
    """The values in a panel that could be codes, or None; and the least and greatest (2, D) of the others, or NaN.

    `ranges` is the least and greatest of all that is held in each dense column, if the caller knows them. With
    `only_customary`, dense columns whose range holds no customary code are not searched.
    """
    with np.errstate(all="ignore"):  # codes may overflow
        if isinstance(panel, Compact):
            return _find_in_compact(panel, ranges, only_customary)
        return _find_in_dense(panel.values, panel.weights, 0, ranges, only_customary)


def merge_extremes(first: Array | None, second: Array | None) -> Array | None:
    """The extremes of two sets of rows, of which either may have none."""
    if first is None or second is None:
        return second if first is None else first
    return np.stack([np.fmin(first[0], second[0]), np.fmax(first[1], second[1])])


def is_customary(values: Array) -> Array:
    """Which values are commonly used as codes."""
    found = _is_among(values, CUSTOMARY)
    long = np.abs(values) >= LONG_NINES[0]
    found[long] |= np.isin(np.abs(values[long]), LONG_NINES)
    return found


def is_unmistakable(values: Array) -> Array:
    """Which values are commonly used as codes, and are hardly ever measurements."""
    return _is_among(values, UNMISTAKABLE)


def _is_among(values: Array, codes: Array) -> Array:
    """Which values are one of some sorted `codes`, to the precision of float32, or are a huge code."""
    with np.errstate(all="ignore"):
        short = values.astype(np.float32)
        found = codes.take(np.searchsorted(codes, short), mode="clip") == short
        if (huge := np.abs(values) >= HUGE).any():
            digits = 10 ** (np.log10(np.abs(values[huge].astype(float))) % 1)
            found[huge] = (np.abs(digits[:, None] / HUGE_DIGITS - 1) < 1e-6).any(axis=1)
    return found


def _last_place(values: Array) -> Array:
    """The greatest power of ten, from 1e-4 to 1e6, of which each value is a multiple; else 1e-6. NaN stays NaN."""
    places = np.where(np.isnan(values), np.nan, 1e-6)
    for place in 10.0 ** np.arange(-4, 7):
        places[np.abs(np.rint(values / place) * place - values) <= 1e-7 * np.abs(values)] = place
    return places


def _could_be_code(values: Array) -> Array:
    """Which values someone might have typed as a code: not small, and with at most three decimals."""
    size = np.abs(values)
    short = np.abs(np.rint(size * 1000) - size * 1000) <= 2e-4 * size
    return (size >= LEAST_CODE) & (size < np.inf) & (short | (size >= HUGE))


def _spans_customary(extremes: Array) -> Array:
    """Which ranges (2, D) may hold a customary code."""
    low, high = extremes.astype(np.float32)
    long = np.maximum(-low, high) >= np.float32(LONG_NINES[0])
    return long | (CUSTOMARY.searchsorted(low) < CUSTOMARY.searchsorted(high, "right"))


def _extremes(values: Array) -> Array:
    """The least and greatest (2, D) of each column, or NaN if it has no value."""
    size, width = values.shape
    if not values.size:
        return np.full((2, width), np.nan)
    fold = FOLDED_WIDTH // width
    if fold > 1 and size > 8 * fold and values.flags.c_contiguous:
        folded = values[: size - size % fold].reshape(-1, fold * width)
        ends = [np.fmin.reduce(folded), np.fmax.reduce(folded), values[-fold:].ravel()]
        values = np.concatenate(ends).reshape(-1, width)
    return np.array([np.fmin.reduce(values), np.fmax.reduce(values)], float)


def _find_in_dense(
    values: Array, weights: Array | None, shift: Array | int, ranges: Array | None, only_customary: bool
) -> tuple[Fills | None, Array]:
    """`find_fills`, for a table that is held less a `shift` of each column."""
    shift = np.broadcast_to(shift, values.shape[1])
    extremes = (_extremes(values) if ranges is None else ranges) + shift
    columns = np.flatnonzero(_spans_customary(extremes) if only_customary else np.ones(len(shift), bool))
    columns = columns[_could_be_code(select_columns(extremes, columns)).any(axis=0)]
    if len(columns):  # four rows clear most columns
        ends = extremes[:, columns]
        few = values[:: len(values) // 4 + 1, columns] + shift[columns]
        low, high = _extremes(np.where((few == ends[0]) | (few == ends[1]), np.nan, few))
        spread_out = (OTHER_GAP * (high - low) > ends[1] - ends[0]) & ~((ends[0] < 0) & (low >= 0))
        columns = columns[~spread_out | is_customary(ends).any(axis=0)]
    if not len(columns):
        return None, extremes
    stride = max(len(values) // SAMPLED_ROWS, min(len(values) // 4, 16), 1)
    sample = values[::stride, columns].astype(float) + shift[columns]
    fills = None
    for _ in range(MOST_CODES):
        apart = _stand_apart(extremes[:, columns], sample)
        suspect = apart.any(axis=0)
        if not suspect.any():
            break
        columns = columns[suspect]
        sample = sample[:, suspect]
        ends = np.where(apart[:, suspect], extremes[:, columns], np.nan)
        ends[1, ends[1] == ends[0]] = np.nan
        rest = values[:, columns].astype(float) + shift[columns]
        rest[(rest < extremes[0, columns]) | (rest > extremes[1, columns])] = np.nan  # those taken off before
        for end in ends:
            held = rest == end
            rows = held.sum(axis=0).astype(float)
            found = Fills(columns, end, rows, rows if weights is None else weights @ held, np.full(len(end), np.inf))
            fills = found.take(rows > 0) if fills is None else fills.merge(found.take(rows > 0))
            rest[held] = np.nan
            sample[sample == end] = np.nan
        extremes[:, columns] = _extremes(rest)
    return fills and fills.beyond(extremes), extremes


def _stand_apart(extremes: Array, sample: Array) -> Array:
    """Which `extremes` (2, C) could be codes, as far as a `sample` of their columns' rows tells."""
    customary = is_customary(extremes)
    possible = customary | (_could_be_code(extremes) & ((extremes <= -9) | (extremes >= 100)))
    others = np.where((possible[0] & (sample == extremes[0])) | (possible[1] & (sample == extremes[1])), np.nan, sample)
    coded = customary.any(axis=0)
    others[:, coded] = np.where(is_customary(others[:, coded]), np.nan, others[:, coded])
    low, high = _extremes(others)
    near = np.maximum(low - extremes, extremes - high) <= np.where(customary, CUSTOMARY_GAP, OTHER_GAP) * (high - low)
    across_zero = (extremes < 0) & (low >= 0)
    apart = possible & (~near | across_zero)
    if len(sample) >= SAMPLED_ROWS and (apart & ~customary).any():  # only customary codes are told from a long tail
        lower, upper = np.sort(np.where(np.isnan(others), low, others), axis=0)[[len(sample) // 10, -len(sample) // 10]]
        long_tailed = (upper > lower) & (high - low > LONG_TAIL * (upper - lower))
        apart &= customary | across_zero | ~long_tailed
    return apart


def _find_in_compact(rows: Compact, ranges: Array | None, only_customary: bool) -> tuple[Fills | None, Array]:
    """`find_fills`, with work that follows the entries that are held."""
    extremes = np.full((2, rows.width), np.nan)
    fills = None
    if rows.sparse_part is not None:
        fills, extremes = _find_in_sparse(rows)
    found, extremes[:, rows.columns] = _find_in_dense(rows.dense, rows.weights, rows.shift, ranges, only_customary)
    if found is None:
        return fills, extremes
    found = replace(found, columns=rows.columns[found.columns])
    return found if fills is None else fills.merge(found), extremes


def _find_in_sparse(rows: Compact) -> tuple[Fills | None, Array]:
    """The customary codes in sparse columns. Entries too small to be codes count towards every column's extremes."""
    table = rows.sparse_part
    least = np.fmin.reduce(table.data, initial=0)
    most = np.fmax.reduce(table.data, initial=0)
    extremes = np.repeat(np.clip([[least], [most]], -LEAST_CODE, LEAST_CODE).astype(float), rows.width, axis=1)
    if least > -LEAST_CODE and most < LEAST_CODE:
        return None, extremes
    small = (table.data < LEAST_CODE) & (table.data > -LEAST_CODE)
    extremes[0] = table.data.min(initial=0, where=small) if least < 0 else 0
    large = np.flatnonzero(~small)
    values = table.data[large].astype(float)
    columns = table.indices[large].astype(int)
    coded = is_customary(values)
    np.fmin.at(extremes[0], columns[~coded], values[~coded])
    np.fmax.at(extremes[1], columns[~coded], values[~coded])
    ones = np.ones(coded.sum())
    weights = ones if rows.weights is None else rows.weights[np.searchsorted(table.indptr, large[coded], "right") - 1]
    fills = Fills(columns[coded], values[coded], ones, weights, np.inf * ones).beyond(extremes)
    return fills and _summed(fills), extremes


def _summed(fills: Fills) -> Fills:
    """The same with one entry for each pair of a feature and a value."""
    pairs, entry = np.unique(fills.columns + 1j * fills.values, return_inverse=True)
    clearances = np.full(len(pairs), np.inf)
    np.minimum.at(clearances, entry, fills.clearances)
    rows = np.bincount(entry, fills.rows)
    return Fills(pairs.real.astype(int), pairs.imag.copy(), rows, np.bincount(entry, fills.weights), clearances)
