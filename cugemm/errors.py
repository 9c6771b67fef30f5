"""Errors that users can act on. Each message is one line with the cause and the way out."""


class CugemmError(Exception):
    """Base class; the command line prints these with no traceback."""


class ModelError(CugemmError):
    """The model file is unreadable, or uses something that is not supported."""


class PlanError(ModelError):
    """The model's shapes or numbers are outside what the kernels compute exactly."""


class InputError(CugemmError):
    """A picture, tensor, dataset or option is wrong."""


class ClassesError(InputError):
    """The data's classes are not the model's."""


class KernelUnavailableError(CugemmError):
    """The named kernel cannot run on this machine."""


class KernelBuildError(KernelUnavailableError):
    """The machine suits the kernel, but compiling it failed."""


class DeviceError(CugemmError):
    """The GPU failed while in use, or ran out of memory."""
