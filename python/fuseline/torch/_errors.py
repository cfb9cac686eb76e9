class UnsupportedModuleError(RuntimeError):
    """Fuseline cannot take the place of a module. The message says why."""

    __module__ = "fuseline.torch"
