"""Runs the toolkit on a step whose backward pass tunes, as a compiled model's first one does.

A made-up device gives autograd the thread that it has for each GPU. That cannot be undone, so this
is a process of its own.
"""

import faulthandler
import os
import sys
import threading

import pytest
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from cutlass_templates import log, testing
from cutlass_templates.bench import timer
from tests.host.stores import stand_in_for_the_gpu

STUCK_S = 20
threads = []


class Elsewhere(torch.Tensor):
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (), device="toy:0")

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        return cls()


class TunesBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return Elsewhere()

    @staticmethod
    def backward(ctx, gradient):
        threads.append(threading.current_thread())
        testing.tune(lambda us: None, {"us": [1]}, cache=False)


def step(us=1):
    TunesBackward.apply(torch.ones((), requires_grad=True)).backward(Elsewhere())


def held_us(queue):
    before = log.counters["tuned"]
    queue()
    return 100.0 * (log.counters["tuned"] - before)


def main(entry):
    _setup_privateuseone_for_python_backend("toy")
    patch, measure_calls = pytest.MonkeyPatch(), timer.measure_calls
    stand_in_for_the_gpu(patch)
    stand_in = timer.measure_calls
    faulthandler.dump_traceback_later(STUCK_S, exit=True)
    if entry == "tune":
        assert testing.tune(step, {"us": [3, 2]}, cache=False) == {"us": 2}
    else:
        turns = iter([measure_calls])
        patch.setattr(timer, "measure_calls", lambda *args: next(turns, stand_in)(*args))
        patch.setattr(timer, "refuse_capture", lambda: None)
        patch.setattr(timer, "_held_us", held_us)
        assert testing.benchmark(step, iterations=2) == 100
    step()
    assert threads[-1] is not threading.main_thread()


if __name__ == "__main__":
    main(sys.argv[1])
    # Autograd's thread may still be freeing the last step's tensors, and it aborts the process if
    # it asks for the GIL while Python shuts down.
    os._exit(0)
