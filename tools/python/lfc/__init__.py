"""What lfc leaves to Python's libraries: downloads from the hub, and tokenizers."""


class InputError(Exception):
    """Bad input. The message names the file, what was found, and the way out."""
