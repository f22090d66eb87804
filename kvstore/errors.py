"""The exceptions that kvstore raises."""


class Error(Exception):
    """The base of all kvstore errors."""


class BadInput(Error, ValueError):
    """An argument, message or file is wrong. Nothing was changed."""


class Unavailable(Error):
    """The daemon is not running, does not answer, or refused the request."""
