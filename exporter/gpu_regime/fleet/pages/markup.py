"""Builds HTML in which text is escaped unless it came from here."""

import html
from collections.abc import Iterable
from typing import TypeAlias

from gpu_regime.terminal.printable import printable


class Markup(str):
    __slots__ = ()


Child: TypeAlias = "str | Iterable[Child] | None"


def tag(name: str, *children: Child, **attributes: str | float) -> Markup:
    """`name` may end in classes, as in `p.quiet`. An attribute's underscores become hyphens."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(printable(str(value)))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{_joined(children)}</{name}>")


def _joined(child: Child) -> str:
    if child is None or isinstance(child, Markup):
        return child or ""
    if isinstance(child, str):
        return html.escape("\n".join(map(printable, child.split("\n"))))
    return "".join(map(_joined, child))
