"""The one error that users are meant to read."""


class InputError(ValueError):
    """Something the user can mend. Commands print its message alone, with no traceback."""
