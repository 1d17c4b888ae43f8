"""The process that workers are forked from. It imports torch and Triton once, so a worker starts in 20 ms.

multiprocessing's own fork server imports the caller's `__main__` again, and its children outlive a killed
parent. This one ends every worker when its socket to the tuner closes, however the tuner ended.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import resource
import signal
import socket
import sys
import warnings
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from tiletune.autotune.lookup.machine import wants_interpreter
from tiletune.autotune.values.errors import TiletuneError

MESSAGE_BYTES = 4096
_PR_SET_PDEATHSIG = 1


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    children: set[int] = set()
    # The GPU driver's library starts an idle thread, which makes Python warn at every fork.
    warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning)
    try:
        control.send(pickle.dumps(_import_libraries()))
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, MESSAGE_BYTES, 2)
            if not message:
                break
            argument = pickle.loads(message)
            if descriptors:  # only a new worker needs any
                if (reply := os.fork()) == 0:
                    control.close()
                    _work(argument, *descriptors)
                children.add(reply)
            else:
                children.discard(argument)
                _kill(argument)
                reply = os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1])
            for descriptor in descriptors:
                os.close(descriptor)
            control.send(pickle.dumps(reply))
    finally:
        for child in children:
            _kill(child)
        os._exit(0)


def _import_libraries() -> int | str:
    """Returns the number of GPUs, or what went wrong. Leaves CUDA alone: it does not survive a fork."""
    try:
        import torch

        gpus = 0 if wants_interpreter() else torch.cuda.device_count()
        if not gpus:
            os.environ["TRITON_INTERPRET"] = "1"
        import triton.runtime.cache

        import tiletune.autotune.measure.measurer
        import tiletune.autotune.measure.preparer  # noqa: F401

        if gpus:
            triton.runtime.cache.triton_key()  # hashes the whole compiler, once for all workers
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    gc.freeze()
    return gpus


def _kill(worker: int) -> None:
    """Ends the worker, and the compilers that it started."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(worker, signal.SIGKILL)


def _work(index: int | None, channel: int, log: int) -> NoReturn:
    """Serves as the Measurer of device `index`, or as a Preparer where that is None."""
    from tiletune.autotune.declare.loading import explain_error
    from tiletune.autotune.measure.measurer import Measurer
    from tiletune.autotune.measure.preparer import Preparer

    try:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and a dump takes gigabytes
        if index is None:
            os.nice(10)  # compiles must not delay the launches that are being timed
        connection = Connection(channel)
        server: Any = None
        while True:
            method, args, kwargs = connection.recv()
            try:
                server = server or (Preparer() if index is None else Measurer(index))
                connection.send((True, getattr(server, method)(*args, **kwargs)))
            except Exception as error:
                connection.send((False, error if isinstance(error, TiletuneError) else explain_error(error)))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
