"""What a check reports."""

from typing import Literal

import msgspec

Status = Literal["ok", "skip", "warn", "fail"]


class Finding(msgspec.Struct, frozen=True):
    """`warn` is slow or at risk, and `fail` does not work. Both come with a fix."""

    status: Status
    found: str
    fix: str | None = None


def verdict(good: object, found: str, fix: str, otherwise: Status = "warn") -> Finding:
    return Finding("ok", found) if good else Finding(otherwise, found, fix)
