"""Changes to other libraries that last as long as a block."""

import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import patch


class Patches(ExitStack):
    def set(self, owner: Any, **attributes: Any) -> None:
        for name, value in attributes.items():
            self.enter_context(patch.object(owner, name, value, create=True))

    def module(self, name: str, /, **contents: Any) -> ModuleType:
        """Only this one is unloaded afterwards: unloading all that a script imports breaks compiled libraries."""
        module, (parent, _, own) = ModuleType(name), name.rpartition(".")
        vars(module).update(contents, __spec__=ModuleSpec(name, None), __path__=[])
        if name in sys.modules:
            self.callback(sys.modules.__setitem__, name, sys.modules[name])
        else:
            self.callback(sys.modules.pop, name)
        sys.modules[name] = module
        if parent:
            self.set(sys.modules[parent], **{own: module})
        return module
