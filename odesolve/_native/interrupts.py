"""Ctrl-C for kernels. Python handles a signal only between its own instructions, and only on its main thread.

So `runtime.ll` puts a handler in front of Python's, which writes to a pipe, and a thread here reads that. Each run of
an executable takes the flag that is current when it begins, and the loops of its kernels end once that is set.
"""

import atexit
import contextlib
import ctypes
import os
import signal
import threading
import time

# A run has so many seconds to finish. A program that catches Ctrl-C to save its last step then still has that step.
_GRACE = 0.3
_FLAGS = 4096


class Interrupts(ctypes.Structure):
    """`@interrupts` of the runtime."""

    _fields_ = (
        ("pythons_handler", ctypes.c_void_p),
        ("last_run", ctypes.c_uint64),  # Its number, and that of its flag.
        ("current", ctypes.c_int32),  # The number of a flag. Each signal moves it on.
        ("pipe", ctypes.c_int32),
        ("flags", ctypes.c_bool * _FLAGS),
        ("main_thread", ctypes.c_size_t),
        ("overdue", ctypes.c_int32),  # While this is `current`, a stopped launch fails, and so ends any loop around it.
    )

    def _stop_before(self, number: int) -> None:
        for earlier in range(number - _FLAGS // 2, number):
            self.flags[earlier % _FLAGS] = True

    def _forget_pipe(self) -> None:
        """A forked process must not stop its parent's kernels."""
        self.pipe = -1

    def _listen(self, pipe: int) -> None:
        """A handler of the user's may mean the work to go on."""
        while os.read(pipe, 64):
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                current = self.current
                time.sleep(_GRACE)
                self._stop_before(current)
                time.sleep(_GRACE)
                self.overdue = current
                time.sleep(_GRACE)
                self.last_run = 0  # A program that is compiled again repeats the numbers of its runs.

    def start(self) -> None:
        handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
        self.pythons_handler = handler_of(signal.SIGINT)
        self.main_thread = threading.main_thread().ident
        self.overdue = -1
        reading, self.pipe = os.pipe()
        os.set_blocking(self.pipe, False)
        atexit.register(lambda: self._stop_before(self.current))  # The thread may not wake again.
        os.register_at_fork(after_in_child=self._forget_pipe)
        with contextlib.suppress(RuntimeError):  # Once the main thread has ended, Python starts no other.
            threading.Thread(target=self._listen, args=(reading,), name="odesolve_interrupts", daemon=True).start()
