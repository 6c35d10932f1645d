"""The two ways in which a launch fails."""


class KernelFault(Exception):
    """On a GPU the kernel would crash, hang, or give a result that depends on timing."""


class NotEmulated(Exception):
    """The kernel may be sound, but uses something that the emulator does not know."""
