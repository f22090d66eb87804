"""Other people's text, on its way to a terminal."""


def printable(text: object) -> str:
    """Control characters and bytes that are not Unicode become visible escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
