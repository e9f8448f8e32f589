"""Types for the options that take a number."""

import argparse
import contextlib
import re
from collections.abc import Callable


def whole(low: int, high: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        digits = re.sub(r"[,_](?=\d{3})", "", text.strip())
        if not (digits.isdecimal() and low <= int(digits) <= high):
            raise argparse.ArgumentTypeError(f"expected a whole number from {low} to {high:,}")
        return int(digits)

    return read


def real(low: float, high: float, unit: str = "") -> Callable[[str], float]:
    def read(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= (number := float(text.strip().removesuffix(unit))) <= high:
                return number
        raise argparse.ArgumentTypeError(f"expected a number from {low:g} to {high:,g}")

    return read
