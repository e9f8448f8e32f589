"""Stands in for two compiled modules. Runs as Python starts: SGLang imports them before plugins."""

import sys
import types


class _Kernels(types.ModuleType):
    """Has every name and no submodule, so imports pass and SGLang's probes for kernels fail."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*args: object, **kwargs: object) -> None:
            from lab.sglang import kernels

            if not hasattr(kernels, name):
                raise NotImplementedError(f"the lab has no sgl_kernel.{name}")
            getattr(kernels, name)(*args, **kwargs)

        return kernel


sys.modules["sgl_kernel"] = _Kernels("sgl_kernel")
sys.modules["sgl_kernel.speculative"] = _Kernels("sgl_kernel.speculative")
# It registers operators of torchvision's CUDA library, which a CPU build of torch cannot load.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")
