"""Python imports this as it starts. It sets the emulator up around the import of torch."""

import ctypes
import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path


class AroundTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch" or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            return None
        spec = PathFinder.find_spec(name)
        import_torch = spec.loader.exec_module

        def exec_module(module):
            library = ctypes.PyDLL(os.environ["EMULATED_GPU_LIBRARY"])  # torch looks for CUDA only once.
            import_torch(module)
            sys.path.insert(0, root := str(Path(__file__).parents[3]))
            import_module("tests.emulated_gpu.cuda").install(library)
            import_module("tests.emulated_gpu.nccl").install(library)
            sys.path.remove(root)
            sys.modules["bitsandbytes"] = None  # peft imports it if it can, and it needs the real CUDA.

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AroundTorch())
