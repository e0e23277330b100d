"""What can go wrong. Every message names the cause and the fix."""


class WeftError(Exception):
    """The base of every error that Weft raises on purpose."""


class ModelError(WeftError, ValueError):
    """A model cannot be found, loaded or served as it was asked for."""


class RequestError(WeftError, ValueError):
    """A request cannot be served as it stands. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLong(RequestError):
    """A request passes the model's context or the memory budget."""


class UnknownModel(RequestError):
    """A request names a model that is not served."""


class Overloaded(WeftError):
    """The queue is full. The same request may succeed later."""


class Unavailable(WeftError):
    """The model is not running: it failed to load, has no room, has stopped or has died."""


class GenerationError(WeftError):
    """A request failed after it joined the batch."""
