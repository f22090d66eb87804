"""Other people's text, on its way to a terminal."""


def printable(value: object) -> str:
    """Control characters and bytes that are not Unicode become visible escapes."""
    if (text := str(value)).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
