"""What a search returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Hit:
    """One retrieved passage. `contents` is Search-R1's layout: the title in double quotes, a newline, the body."""

    id: str
    contents: str
    score: float
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)  # the corpus row's other fields

    @property
    def title(self) -> str:
        """The first line, with its quotes."""
        return self.contents.partition("\n")[0]

    @property
    def text(self) -> str:
        return self.contents.partition("\n")[2]
