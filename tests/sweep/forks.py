"""Runs one function in a fresh fork: quiet, short-lived, and kept to a temporary folder."""

import os
import pickle
import resource
import signal
import sys
import tempfile
import traceback
from typing import NamedTuple

TIMEOUT = 60
_OUTSIDE = (
    "socket.",
    "subprocess.",
    "urllib.",
    "os.exec",
    "os.fork",
    "os.posix_spawn",
    "os.system",
)
_CHANGES_A_FILE = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree"}


class Refused(BaseException):
    """A call tried to reach beyond its own process and folder."""


class Died(NamedTuple):
    status: int


def forked(function, *arguments):
    """What ``function(*arguments)`` returns in a fork, or `Died`."""
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory(prefix="sweep-") as folder:
        child = os.fork()
        if not child:
            try:
                writer = _close_all_but(writer)
                _confine(folder)
                reply = pickle.dumps((function(*arguments), None))
            except BaseException:
                reply = pickle.dumps((None, traceback.format_exc()))
            try:
                with open(writer, "wb") as pipe:
                    pipe.write(reply)
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            reply = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not reply:
        return Died(status)
    result, fault = pickle.loads(reply)
    if fault:
        raise RuntimeError(f"the sweep itself failed on {arguments}:\n{fault}")
    return result


def printed():
    """In a fork, all that it has written to stdout and stderr."""
    return os.pread(2, os.fstat(2).st_size, 0).decode(errors="replace")


def _close_all_but(descriptor):
    """A guessed number can be taken for a file descriptor, so none is left that it could name."""
    kept = os.dup2(descriptor, 255)
    os.closerange(3, kept)
    return kept


def _confine(folder):
    """The rules keep risky names from being called. This is a net under them, for Python code."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(TIMEOUT)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.chdir(folder)
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    sys.dont_write_bytecode = True
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open("output", os.O_RDWR | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.closerange(3, 5)
    writable = (folder, os.environ["CUPY_CACHE_DIR"], os.devnull)

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in _CHANGES_A_FILE:
            path = arguments[0]
            if not (
                isinstance(path, int) or os.path.abspath(os.fsdecode(path)).startswith(writable)
            ):
                raise Refused(f"{event} {path}")
        elif event.startswith(_OUTSIDE) and event != "socket.gethostname":
            raise Refused(event)

    sys.addaudithook(audit)
