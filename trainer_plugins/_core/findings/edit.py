"""Defines `Edit`, the change to a source file that a finding proposes as its fix."""

import dataclasses

from ..pickles import pickled_by_public_name


@pickled_by_public_name
@dataclasses.dataclass(frozen=True)
class Edit:
    """Put `replacement` in the place of a span. Lines count from 1, and characters from 0.

    A safe edit needs no review: its names are bound, and it loses no write. One that is away from
    the faulty line may have a `fallback` on that line.
    """

    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    replacement: str
    safe: bool
    fallback: "Edit | None" = None
