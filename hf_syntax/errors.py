"""The exceptions that hf-syntax raises for invalid input."""


class InputError(ValueError):
    """A file, model or argument is invalid. The message gives the location and the reason.

    Examples:
        >>> from hf_syntax import InputError, TreeActionTokenizer
        >>> try:
        ...     TreeActionTokenizer.train([])
        ... except InputError as error:
        ...     print(error)
        `trees` is empty; a tokenizer requires at least one tree
    """

    @classmethod
    def from_location(cls, file_name: str, line_number: int, message: str) -> InputError:
        """Return an error whose `message` is prefixed with `file_name` and the 1-based `line_number`."""
        return cls(f"{file_name}, line {line_number}: {message}")


class DivergenceError(InputError):
    """A loss, a weight or a score is not finite."""
