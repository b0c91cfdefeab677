"""Names for what is derived."""

import keyword
from collections.abc import Iterable

MOST_LETTERS = 40


class Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = {*taken, *keyword.kwlist}

    def fresh(self, hint: str) -> str:
        stem = name = hint[:MOST_LETTERS].rstrip("_")
        number = 1
        while name in self.taken:
            number += 1
            name = f"{stem}_{number}"
        self.taken.add(name)
        return name

    def copy(self) -> "Names":
        return Names(self.taken)
