"""Whether two spellings name the same units. Nothing is converted, so hPa is not Pa and Celsius is not kelvin."""

from __future__ import annotations

import re
from collections import Counter

# Each symbol with its other names, which match in any case and in the plural.
NAMES = {
    "K": "k kelvin degk degkelvin",
    "degC": "c celsius centigrade degc degcelsius degcentigrade",
    "degF": "fahrenheit degf degfahrenheit",
    "deg": "deg degree",
    "m": "meter metre",
    "cm": "centimeter centimetre",
    "mm": "millimeter millimetre",
    "km": "kilometer kilometre",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "d": "day",
    "yr": "year",
    "g": "gram",
    "kg": "kg kilogram",
    "Pa": "pa pascal",
    "hPa": "hpa hectopascal mb mbar millibar",
    "dbar": "decibar",
    "W": "w watt",
    "J": "joule",
    "N": "newton",
    "V": "volt",
    "mV": "millivolt",
    "uV": "microvolt",
    "mol": "mole",
    "knot": "knot kt",
    "psu": "psu",
    "%": "percent",
    "1": "dimensionless unitless fraction",
}
SYMBOLS = {name: symbol for symbol, names in NAMES.items() for name in names.split()}
PLAIN_CHARACTERS = str.maketrans("⁻¹²³\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}·_", "-123uu  ")
TERM = re.compile(r"(?P<number>\d+(?:\.\d+)?(?:[eE][-+]?\d+)?(?!\^))|(?P<name>[A-Za-z%]+|10)\^?(?P<power>[-+]?\d+)?")
Factors = tuple[Counter[str], Counter[str]]  # the powers above and below the line


def same_units(first: str, second: str) -> bool:
    """Whether two units differ only in spelling, as "m/s" and "m s**-1" do."""
    ours = _factors(first)
    theirs = _factors(second)
    if ours is None or theirs is None:
        return first.split() == second.split()
    # A ratio such as kg/kg is also written 1, but it is not mol/mol.
    ratios = ours[0] == ours[1] and theirs[0] == theirs[1]
    return ours == theirs or (ratios and not (ours[0] and theirs[0]))


def raised(units: str, power: int) -> str:
    """Units to a power, as CF writes them: "K^2", or "(m s-1)^2"."""
    if power == 1 or units == "1":
        return units
    return f"{units}^{power}" if units.isidentifier() else f"({units})^{power}"


def _factors(units: str) -> Factors | None:
    """None for text that is not a product of powers."""
    text = units.translate(PLAIN_CHARACTERS).replace("**", "^").replace("°", "deg")
    text = re.sub(r"(?i)\bdeg(?:rees?)?\.? *(?=(?:[ckf]|celsius|centigrade|kelvin|fahrenheit)\b)", "deg", text)
    text = re.sub(r"\^[({]([-+]?\d+)[)}]", r"^\1", text)
    text = re.sub(r"(?i) per ", "/", text)
    text = re.sub(r"/ *\(([^()/]*)\)", lambda group: "/" + "/".join(re.split(r"[ *.]+", group[1].strip())), text)
    if TERM.sub("", text).strip(" /*."):
        return None
    factors: Factors = (Counter(), Counter())
    for term in TERM.finditer(text):
        power = int(term["power"] or 1)
        if text[: term.start()].rstrip().endswith("/"):
            power = -power
        symbol = f"{float(term['number']):g}" if term["number"] else _symbol(term["name"])
        if symbol != "1":
            factors[power < 0][symbol] += abs(power)
    return factors


def _symbol(name: str) -> str:
    lower = name.lower()
    return SYMBOLS.get(lower) or (len(name) > 3 and SYMBOLS.get(lower.removesuffix("s"))) or name
