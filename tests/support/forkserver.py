"""A process that imports one test module, and then forks for each of its tests.

Importing the frameworks is slow and starts no driver, so each fork is a fresh, cold process.
A test that aborts or hangs takes only its own fork down.
"""

import ast
import faulthandler
import gc
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import warnings

import pytest

from . import ROOT, spare_the_collector


class ForkServer:
    """It has a process for each set of variables that the running module's tests need."""

    def __init__(self, timeout):
        self.timeout = timeout
        self.module, self.processes = None, {}

    def run(self, module, env, *request):
        """Run one test, and return its outcome with a text.

        That is "passed" and what it returned, "skipped" and the reason, or "failed" and its output.
        """
        if module != self.module:
            self.stop()
            self.module = module
        if (key := frozenset(env.items())) not in self.processes:
            self.processes[key] = subprocess.Popen(
                [sys.executable, "-m", __name__, module, str(self.timeout)],
                cwd=ROOT,
                env=os.environ | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        process = self.processes[key]
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)

    def stop(self):
        while self.processes:
            _, process = self.processes.popitem()
            process.kill()
            process.communicate()


def _import_with_readable_asserts(name):
    from _pytest.assertion.rewrite import rewrite_asserts

    spec = importlib.util.find_spec(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    source = spec.loader.get_data(spec.origin)
    tree = ast.parse(source)
    rewrite_asserts(tree, source, spec.origin)
    exec(compile(tree, spec.origin, "exec"), vars(module))
    return module


def _run_test(test, arguments, env):
    from devctx import DevctxWarning

    os.environ.update(env)
    faulthandler.enable()
    warnings.simplefilter("error", DevctxWarning)
    swallowed = []
    sys.unraisablehook = swallowed.append
    try:
        returned = test(**arguments)
        if swallowed:
            raise swallowed[0].exc_value
    except pytest.skip.Exception as skip:
        return "skipped", skip.msg
    except BaseException:
        traceback.print_exc()
        return "failed", None
    return "passed", returned


def _serve(name, timeout):
    import signal

    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    gc.disable()
    for framework in os.environ.pop("DEVCTX_TEST_IMPORTS", "").split():
        importlib.import_module(framework)
    module = _import_with_readable_asserts(name)
    gc.enable()
    spare_the_collector()
    while requests.peek(1):
        function, arguments, env = pickle.load(requests)
        with (
            tempfile.TemporaryFile("w+", errors="replace") as output,
            tempfile.TemporaryFile() as verdict,
        ):
            child = os.fork()
            if not child:
                signal.alarm(timeout)
                for stream in (1, 2):
                    os.dup2(output.fileno(), stream)
                reply = _run_test(getattr(module, function), arguments, env)
                os.write(verdict.fileno(), pickle.dumps(reply))
                sys.stdout.flush()
                os._exit(reply[0] == "failed")
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            output.seek(0)
            verdict.seek(0)
            if status:
                reply = "failed", f"{output.read()}\nexit status {status}"
            else:
                reply = pickle.load(verdict)
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
