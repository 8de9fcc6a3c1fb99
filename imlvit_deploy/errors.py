"""What the package raises on purpose. Any other exception is a bug."""


class ImlVitError(Exception):
    """The base of the family. Its message names the cause and is fit to show to a user."""


class InputError(ImlVitError, ValueError):
    """An image, checkpoint, data set or option that can't be used."""


class BundleError(ImlVitError):
    """A bundle that is missing, damaged or can't be written."""


class BackendError(ImlVitError, RuntimeError):
    """A back end, device or extra that is missing, closed or has failed."""


class ParityError(ImlVitError):
    """A graph or engine whose output is too far from the reference's."""
