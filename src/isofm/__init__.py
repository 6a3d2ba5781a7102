"""Generative flow models that need one network evaluation per sample.

The public names are listed in `__init__.pyi`. They load on first use, so `isofm --help` needs no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
