"""A second device for machines that have none. Its tensors are on the CPU, with marked storage.

It refuses what a GPU refuses, and counts the calls that would make the host wait for one. Autograd
runs the backward pass outside it, so there every tensor is taken to be on the device, and only the
waits are counted. The inside of the WKV operator is not seen.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)  # autocast and the kernels go by the type

_READ_VALUES = {
    "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "equal",
    "nonzero", "masked_select", "unique",
}  # fmt: skip
_FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


class MixedDevicesError(Exception):
    pass


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_simulated", False)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _put_on_device(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().is_simulated = True
    return result


class SimulatedDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.synchronizations = []  # the name of each call

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            return self._get(func, args[0])
        if name in ("to", "cpu"):
            return self._move(name, func, args, kwargs)
        if name == "backward":
            with _WaitsInBackward(self.synchronizations):
                return func(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        on_device = any(map(is_on_device, tensors))
        if name == "__set__" or name == "_has_compatible_shallow_copy_type":
            return func(*args, **kwargs)
        if name == "copy_":
            crosses = is_on_device(args[0]) != is_on_device(args[1])
            self._wait(name, crosses and not kwargs.get("non_blocking"))
            return func(*args, **kwargs)
        if on_device:
            self._check(name, args, tensors)
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]) == DEVICE
        from_host = name in _FROM_HOST_DATA and not isinstance(args[-1], Tensor)
        self._wait(name, on_device and from_host)
        result = func(*args, **kwargs)
        return _put_on_device(result) if on_device else result

    def _wait(self, name, waits=True):
        if waits:
            self.synchronizations.append(name)

    def _get(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if name in ("device", "is_cpu", "grad") and is_on_device(tensor):
            return {"device": DEVICE, "is_cpu": False, "grad": _put_on_device(value)}[name]
        return value

    def _move(self, name, func, args, kwargs):
        source = target = is_on_device(args[0])
        for argument in ["cpu"] if name == "cpu" else [*args[1:], kwargs.get("device")]:
            if isinstance(argument, Tensor):
                target = is_on_device(argument)
            elif isinstance(argument, str | torch.device):
                target = torch.device(argument) == DEVICE
        result = func(*args, **kwargs)
        if source != target:
            self._wait(name, source or not kwargs.get("non_blocking"))
            result = result.clone()
        return _put_on_device(result) if target else result

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise MixedDevicesError("NumPy cannot read a tensor on the device.")
        self._wait(name, name in _READ_VALUES)
        if name == "wkv.default":  # the levels are for the launches
            tensors = _tensors(args[:4])
        if name in _INDEXING and is_on_device(args[0]):
            indices = _tensors(args[1])
            has_mask = any(index.dtype == torch.bool for index in indices)
            from_host = isinstance(args[1], list) or not all(map(is_on_device, indices))
            self._wait(name, has_mask or from_host)
            tensors = _tensors(args[2:])
        if any(tensor.ndim and not is_on_device(tensor) for tensor in tensors):
            raise MixedDevicesError(f"{name} got tensors on the device and on the host.")


class _WaitsInBackward(TorchDispatchMode):
    def __init__(self, synchronizations):
        super().__init__()
        self.synchronizations = synchronizations

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        has_mask = name.startswith(("index", "_index")) and any(
            index.dtype == torch.bool for index in _tensors(args[1])
        )
        if has_mask or name in ("_local_scalar_dense", "nonzero", "masked_select"):
            self.synchronizations.append(name)
        return func(*args, **kwargs or {})


@contextmanager
def training_on_simulated_device():
    """Yields a list, to which each micro-batch's forward and backward passes add their waits."""
    from rwkv_rlhf.training.updaters import WeightUpdater

    device, per_microbatch = SimulatedDevice(), []
    backward_passes = WeightUpdater._backward_passes

    def counted(*arguments):
        device.synchronizations.clear()
        for backward_pass in backward_passes(*arguments):
            yield backward_pass
            per_microbatch.append(list(device.synchronizations))
            device.synchronizations.clear()

    with (
        mock.patch.object(SingleDeviceStrategy, "root_device", DEVICE),
        mock.patch.object(WeightUpdater, "_backward_passes", counted),
        device,
    ):
        yield per_microbatch
