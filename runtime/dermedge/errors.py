"""Failures that a user can act on. Each message is one sentence that names the cause."""


class DermedgeError(Exception):
    """Base of every expected failure."""


class ConfigError(DermedgeError):
    """A setting is missing or wrong."""


class ImageError(DermedgeError, ValueError):
    """A file or an array is not a usable image."""


class BundleError(DermedgeError):
    """A bundle is damaged, fails its self-test or needs a newer runtime."""


class InferenceError(DermedgeError):
    """An engine gave no trustworthy output."""


class SourceError(DermedgeError):
    """The source has no frame to give."""


class NotReadyError(DermedgeError):
    """The device has no model yet."""


class LabelError(DermedgeError):
    """A label cannot be accepted."""


class UnknownCaseError(DermedgeError):
    """No case has this number."""


class StoreError(DermedgeError):
    """A database cannot be opened, read or written."""


class MessageError(DermedgeError):
    """An MQTT message is malformed, too large or not signed by the host."""


class DiskFullError(StoreError):
    """There is no room for more."""


class DamagedError(StoreError):
    """A database is no longer what was written."""


class BackupError(DermedgeError):
    """A backup cannot be made or restored."""
