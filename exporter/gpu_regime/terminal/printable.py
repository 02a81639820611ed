"""Keeps other people's text from acting on a terminal."""


def printable(text: str) -> str:
    """The text on one line, with escape sequences and direction marks spelt out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
