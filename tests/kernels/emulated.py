"""The CUDA backend, with its sources built for the CPU behind `cuda/host.h`."""

from contextlib import nullcontext

from rwkv_rlhf.kernels import build
from rwkv_rlhf.kernels.cuda import Cuda

HOST = ("g++", "-std=c++20", "-pthread", "-x", "c++")


class Emulated(Cuda):
    def supports(self, version, size, device):
        return True

    def compiler(self, device):
        return build.Compiler((*HOST, "-O1", "-fPIC"))

    def using(self, device):
        return nullcontext()

    def stream(self, device):
        return 0
