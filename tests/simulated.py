"""A pytest plugin that stands in for a GPU: TRITON_INTERPRET=1 pytest -p tests.simulated -m gpu.

Nothing runs until the test's own thread waits. Then streams take turns in an order that SEED
picks, bound only by their events. Kernels are the real ones, in Triton's interpreter. Memory is
junk when new or freed, the arena has another address on the GPU than on the host, and the GPU is
number 1, which a new thread must choose. It says nothing about speed or about a real driver.
"""

import ctypes
import itertools
import os
import random
import sys
import threading
import time
import weakref
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter

from kvstore.kernels import gather, pack
from kvstore.transfer import driver

DEVICE, JUNK, INVALID = torch.device("cuda", 1), 0xA5, 1
faults, order, running = [], random.Random(), threading.Lock()
handles, numbers = weakref.WeakValueDictionary(), itertools.count(1)
streams = []
reachable = {}  # by kernels: where each range starts, and its end
parts = {}  # of the arena: each one's address, and its size and address on the GPU


def require(condition, fault):
    if not condition:
        faults.append(fault)
    return condition


# Streams and events.


class Here(threading.local):
    device, stream = 0, None


here = Here()


def on_the_gpu(what):
    require(here.device == DEVICE.index, f"{what} while another GPU is current")


@contextmanager
def using(device, stream=None):
    before = here.device, here.stream
    here.device, here.stream = getattr(device, "index", device), stream or here.stream
    try:
        yield
    finally:
        here.device, here.stream = before


def current_stream(device=None):
    if device is None:
        on_the_gpu("asked for a stream")
    return here.stream or default


class Stream:
    def __init__(self, priority=0):
        self.work, self.cuda_stream = deque(), next(numbers)
        handles[self.cuda_stream] = self
        streams.append(self)

    def later(self, job, after=(True,)):
        self.work.append((after, job))

    def record_event(self, event=None):
        event = event or Event()
        event.reached = reached = []
        self.later(partial(reached.append, True))
        return event

    def wait_event(self, event):
        self.later(int, event.reached)

    def synchronize(self):
        run_until(self.record_event().reached)


class Event:
    def __init__(self, blocking=False):
        self.reached, self.cuda_event = [True], next(numbers)  # until it is recorded
        handles[self.cuda_event] = self

    def wait(self, stream):
        stream.wait_event(self)

    def query(self):
        return bool(self.reached)

    def synchronize(self):
        on_the_gpu("waited for an event")
        run_until(self.reached)


def caller_waits():
    main = threading.main_thread()
    code = sys._current_frames()[main.ident].f_code
    waits = code.co_filename == threading.__file__ or code.co_name in ("eventually", "wait_layer")
    return waits or threading.current_thread() is main


def run_until(reached):
    while not (reached or caller_waits()):
        time.sleep(0.001)
    with running:
        turns = [stream for stream in streams if stream.work]
        order.shuffle(turns)
        unrest = order.choice([0, 0.5])  # one stream runs far ahead, or they interleave
        while not reached:
            if order.random() < unrest:
                order.shuffle(turns)
            work = next(s.work for s in turns if s.work and s.work[0][0])
            try:
                work.popleft()[1]()
            except Exception as error:
                faults.append(repr(error))


def synchronize():
    for stream in streams[:]:
        stream.synchronize()


# Memory.


class Block:
    """As in torch's allocator, its stream reuses it at once, but after those that are recorded."""

    def __init__(self, size):
        self.bytes, self.users = torch.full((size + 1,), JUNK, dtype=torch.uint8), set()
        reachable[self.bytes.data_ptr()] = self.bytes.data_ptr() + size
        weakref.finalize(self, Block.free, self.bytes, current_stream(DEVICE), self.users)

    @staticmethod
    def free(memory, stream, users):
        for user in users:
            stream.wait_event(user.record_event())
        stream.later(lambda: reachable.pop(memory.fill_(JUNK).data_ptr()))


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda = DEVICE, True

    def __new__(cls, real, block):
        where = real.shape, real.stride(), real.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *where, dtype=real.dtype)
        self.values, self.block = real, block
        return self

    @classmethod
    def made(cls, like, compute):
        block = Block(like.nbytes)
        values = block.bytes[: like.nbytes].view(like.dtype).view(like.shape)
        current_stream(DEVICE).later(lambda: values.copy_(compute()))
        return cls(values, block)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        if func.is_view:
            view = func(args[0].values, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda t: cls(t, args[0].block), view)

        def bound(change):
            given, named = tree_map_only(cls, change, (args, kwargs))
            return partial(func, *given, **named)

        run = bound(lambda t: t.values)
        if func._schema.is_mutable:
            current_stream(DEVICE).later(run)
            return args[0]
        like = bound(lambda t: torch.zeros_like(t.values))()
        if isinstance(like, torch.Tensor):
            return cls.made(like, run)
        current_stream(DEVICE).synchronize()
        return run()

    def data_ptr(self):
        return self.values.data_ptr()

    def record_stream(self, stream):
        self.block.users.add(stream)

    def cpu(self):
        current_stream(DEVICE).synchronize()
        return self.values.clone()

    def to(self, device, dtype=None, copy=False):
        assert is_gpu(device)
        return plain_to(self, dtype or self.dtype, copy=copy)


def is_gpu(device):
    return str(device).startswith("cuda")


def to(tensor, *args, non_blocking=False, **options):
    if not (args and is_gpu(args[0])):
        return plain_to(tensor, *args, **options)
    source = tensor if non_blocking else tensor.clone()
    moved = OnGpu.made(tensor, lambda: source)
    if not non_blocking:
        current_stream(DEVICE).synchronize()
    return moved


def factory(make, *args, device=None, pin_memory=False, **options):
    if is_gpu(device):
        values = make(*args, **options)
        return OnGpu.made(values, lambda: values)
    tensor = make(*args, device=device, **options)
    if pin_memory:
        reachable[tensor.data_ptr()] = tensor.data_ptr() + tensor.nbytes
        weakref.finalize(tensor, reachable.pop, tensor.data_ptr(), None)
    return tensor


def can_reach(first, size):
    ranges = np.array([(0, 0), *sorted(reachable.copy().items())], np.uint64)
    return (first + size <= ranges[np.searchsorted(ranges[:, 0], first, "right") - 1, 1]).all()


def checked(access, mask_at):
    def checked_access(builder, pointers, *args):
        live = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)]
        size = pointers.get_element_ty().primitive_bitwidth // 8
        assert can_reach(live, size), "a kernel touched memory that is not the GPU's"
        return access(builder, pointers, *args)

    return checked_access


# Kernels.


class Compiled:
    """What a launch returns. It keeps the types of that launch's arguments."""

    def __init__(self, kernel, *like, grid, warmup, num_warps, **fixed):
        self.kernel, self.fixed, self.threads = kernel, fixed, 32 * num_warps
        self.types = [tl.str_to_ty(triton.runtime.jit.mangle_type(each), None) for each in like]
        self.kinds = [np.uint64 if t.is_ptr() else np.dtype(t.name).type for t in self.types]
        self.function, self.metadata = next(numbers), SimpleNamespace(shared=0)
        handles[self.function] = self

    def __getitem__(self, grid):
        def runner(*args, stream):
            assert args[len(self.types) :] == tuple(self.fixed.values())
            self.launch(grid, args[: len(self.types)], stream)

        return runner

    def launch(self, grid, values, stream):
        on_the_gpu("launched a kernel")
        args = []
        for value, kind, of in zip(values, self.kinds, self.types, strict=True):
            require(not (of.is_ptr() and value % 16), "it was compiled for aligned pointers")
            args.append(tl.tensor(interpreter.TensorHandle(np.array([value], kind), of), of))
        run = partial(interpret, self.kernel, *args, grid=grid, warmup=False, **self.fixed)
        handles[stream].later(run)


def once(patch):
    """Nothing compiles here, and patching the language for each call takes most of the time."""
    scopes = []

    def patch_once(function):
        scopes[:] = scopes or [patch(function)]
        return SimpleNamespace(restore=int)

    return patch_once


# The runtime's calls.

libc, calls, events = ctypes.CDLL(None), {}, {}
libc.mremap.restype = ctypes.c_void_p
P, SIZE, INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
MESSAGE = ctypes.create_string_buffer(b"invalid argument")


def call(*types, returns=INT, anywhere=False):
    def define(function):
        def body(*args):
            try:
                if not anywhere:
                    on_the_gpu(function.__name__)
                return function(*args) or 0
            except Exception as error:
                faults.append(f"{function.__name__}: {error!r}")
                return INVALID

        calls["hip" + function.__name__] = ctypes.CFUNCTYPE(returns, *types)(body)

    return define


@call(P, SIZE, INT)
def HostRegister(address, size, flags):
    alias = libc.mremap(P(address), SIZE(0), SIZE(size), 1)  # the same pages, mapped again
    parts[address], reachable[alias] = (size, alias), alias + size


@call(P, anywhere=True)
def HostUnregister(address):
    size, alias = parts.pop(address)
    del reachable[alias]
    libc.munmap(P(alias), SIZE(size))


@call(ctypes.POINTER(ctypes.c_uint64), P, INT)
def HostGetDevicePointer(pointer, address, flags):
    pointer[0] = parts[address][1]


@call(anywhere=True)
def GetLastError():
    pass


@call(INT, returns=P, anywhere=True)
def GetErrorString(code):
    return ctypes.addressof(MESSAGE)


@call(INT, anywhere=True)
def SetDevice(device):
    here.device = device


@call(P, SIZE, P, SIZE, SIZE, SIZE, INT, P)
def Memcpy2DAsync(to, to_pitch, source, pitch, width, height, kind, stream):
    def registered():
        end = source + pitch * (height - 1) + width
        return any(at <= source and end <= at + size for at, (size, _) in parts.copy().items())

    def copy():
        assert registered() and can_reach(np.uint64(to), to_pitch * (height - 1) + width)
        for row in range(height):
            ctypes.memmove(to + row * to_pitch, source + row * pitch, width)

    if not (kind == 1 and width <= min(pitch, to_pitch) and registered()):
        return INVALID
    handles[stream].later(copy)


@call(ctypes.POINTER(P), INT)
def EventCreateWithFlags(handle, flags):
    event = Event()
    handle[0], events[event.cuda_event] = event.cuda_event, event


@call(P, P)
def EventRecord(event, stream):
    handles[stream].record_event(handles[event])


@call(P, P, INT)
def StreamWaitEvent(stream, event, flags):
    handles[stream].wait_event(handles[event])


@call(P)
def StreamSynchronize(stream):
    handles[stream].synchronize()


@call(P)
def EventSynchronize(event):
    handles[event].synchronize()


@call(P)
def EventDestroy(event):
    del events[event]


@call(P, *[INT] * 7, P, ctypes.POINTER(P), P)
def ModuleLaunchKernel(function, x, y, z, threads, one, also_one, shared, stream, at, extra):
    compiled = handles[function]
    kinds = [*compiled.kinds, np.uint64, np.uint64]  # Triton's scratch pointers come last
    values = [np.ctypeslib.as_ctypes_type(k).from_address(at[i]).value for i, k in enumerate(kinds)]
    assert (threads, one, also_one, extra, *values[-2:]) == (compiled.threads, 1, 1, None, 0, 0)
    compiled.launch((x, y, z), values[:-2], stream)


# Putting it all in place.

default, here.device = Stream(), DEVICE.index
plain_to, interpret = torch.Tensor.to, interpreter.InterpretedFunction.run
torch.Tensor.to, torch.version.hip, driver._runtime = to, "simulated", calls
for name in "empty", "zeros", "arange", "randint":
    setattr(torch, name, partial(factory, getattr(torch, name)))
vars(torch.cuda).update(
    Stream=Stream,
    Event=Event,
    device=using,
    stream=partial(using, DEVICE),
    current_stream=current_stream,
    synchronize=synchronize,
    is_available=lambda: True,
    _sleep=int,
)
interpreter.InterpretedFunction.run = lambda *args, **options: Compiled(*args, **options)
for name, mask_at in ("create_masked_load", 0), ("create_masked_store", 1):
    builder = interpreter.InterpreterBuilder
    setattr(builder, name, checked(getattr(builder, name), mask_at))
interpreter._patch_lang = once(interpreter._patch_lang)
target = SimpleNamespace(warp_size=32)
triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
# The interpreter's time goes by the program.
gather.LOAD_PROGRAMS = gather.STORE_PROGRAMS = gather.STAGED_PROGRAMS = gather.NARROW_PROGRAMS = 1
gather.BLOCK, pack.PROGRAMS = 2048, 1
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def simulation(request):
    order.seed(os.environ.get("SEED", "") + request.node.name)
    yield
    synchronize()
    del streams[1:]
    found, faults[:] = faults[:], []
    assert not found and not events
