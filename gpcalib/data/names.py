"""Matching users' names, with errors that say what was probably meant."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, TypeAlias

__all__ = [
    "Names",
    "check_choice",
    "check_count",
    "check_distinct",
    "listing",
    "locate",
    "lookalike",
]


Names: TypeAlias = str | int | Iterable[str | int]
"""One name or several."""


def listing(names: Iterable[object], most: int = 12) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def lookalike(name: str, others: Iterable[str]) -> str | None:
    """Another name that differs from `name` only in case or spacing."""

    def folded(text: str) -> str:
        return re.sub(r"[\s_\ufeff]+", "", text).casefold()

    return next((o for o in others if o != name and folded(o) == folded(name)), None)


def check_distinct(names: Sequence[str], argument: str) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{argument} has {listing(repeated)} more than once")


def locate(wanted: Any, names: Sequence[str], argument: str, kind: str) -> list[int]:
    """Positions in `names` of one name or several; integers are positions, unless names are."""
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    positions, by_position = [], range(0 if any(map(str.isdigit, names)) else len(names))
    for item in [wanted] if isinstance(wanted, str | Integral) else wanted:
        if str(item) in names:
            positions.append(names.index(str(item)))
        elif isinstance(item, Integral) and not isinstance(item, bool) and item in by_position:
            positions.append(int(item))
        else:
            close = difflib.get_close_matches(str(item), names, 1)
            guess = lookalike(str(item), names) or (close[0] if close else None)
            hint = f"did you mean {guess!r}?" if guess else f"choose from {listing(names)}"
            raise ValueError(f"{argument}: there is no {kind} {item!r}; {hint}")
    check_distinct([names[position] for position in positions], argument)
    return positions


def check_choice(value: object, choices: Sequence[str], argument: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} must be one of {listing(choices)}, not {value!r}")


def check_count(value: Any, argument: str, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise ValueError(f"{argument} must be an integer from {least} to {most}, not {value!r}")
    return int(value)
