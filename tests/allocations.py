"""Counts the bytes of the tensors that operators create, for as long as each lives."""

import weakref

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class AllocationCounter(TorchDispatchMode):
    """Scratch memory inside an operator is not seen."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size):
        self.live -= size


def _storages(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    found = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return {id(storage): storage for storage in found}
