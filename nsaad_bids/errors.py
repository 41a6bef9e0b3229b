"""The exceptions of the package. The command line maps each to a message and an exit status."""


class NsaadError(Exception):
    """The base class: an error whose message is sufficient for the user, without a traceback."""


class OptionError(NsaadError):
    """The options contradict each other or the model, or need an extra that is not installed."""


class DatasetError(NsaadError):
    """The dataset, or a file that an option names, cannot be used."""


class ModelError(NsaadError):
    """The model is missing, damaged or newer than this release, or cannot be trained."""


class NoScansError(NsaadError):
    """The selection matches no scan."""


class OutputError(NsaadError):
    """The output or work directory cannot be written."""


class ScanRefused(NsaadError):
    """One image cannot be read or analyzed. Other scans are not affected."""


class ScanFailed(NsaadError):
    """A read error or a crash of a registration backend stopped one image. A retry may succeed."""
