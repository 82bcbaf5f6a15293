"""The refusal that `verify` reports as a failure, since it is a finding about the model."""

from trtllm_export.base.errors import ExportError


class Unloadable(ExportError):
    """The files do not hold the model that their config describes."""
