"""The tuner's own error."""


class TuningError(ValueError):
    """No candidate could win, or none could be checked."""
