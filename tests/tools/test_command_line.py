"""``python -m devctx run`` and ``watch``, with their arguments and errors."""

import pytest

from ..support import ROOT, need, python

need("torch")
WORDS = ["--", "--json", "-h", "-m", "--device", "--", "a b"]
PROGRAM = """
import atexit, os, pickle, sys, torch, helper
assert os.path.isabs(__file__)
class Own: pass
atexit.register(lambda: pickle.dumps(Own) and print("pickled"))
print(__name__, sys.argv[1:], torch.ones(1).device, helper.WORD)
sys.exit(3)
"""


@pytest.mark.parametrize("how", ["script", "module"])
def test_run_passes_on_arguments_and_the_exit_status(how, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "helper.py").write_text("WORD = 'sibling'")
    program, cwd = (
        ([tmp_path / "program.py"], ROOT) if how == "script" else (["-m", "program"], tmp_path)
    )
    done = python("-m", "devctx", "run", "meta", *program, *WORDS, check=False, cwd=cwd)
    assert (done.returncode, done.stdout) == (
        3,
        f"__main__ {WORDS} meta sibling\npickled\n",
    )


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("run", 2, "needs a script"),
        ("run -m fails", 2, "device"),
        ("run cpu", 2, "needs a script"),
        ("run cpu -m", 2, "needs a script"),
        ("run cpu --only cpu fails.py", 2, "unrecognized"),
        ("run cpu -m .json", 2, "no module"),
        ("run cdua fails.py", 2, "Did you mean 'cuda'"),
        ("run cuda:99 fails.py", 2, "cuda:99 is unavailable"),
        ("run cpu absent.py", 2, "no file 'absent.py'"),
        ("run cpu -m absent", 2, "no module 'absent'"),
        ("run cpu -m json.absent.too", 2, "no module 'json.absent.too'"),
        ("run cpu fails.py", 1, "ZeroDivisionError"),
        ("watch", 2, "needs a script"),
        ("watch --only", 2, "expected one argument"),
        ("watch --only=cdua fails.py", 2, "Did you mean 'cuda'"),
        ("watch fails.py", 1, "ZeroDivisionError"),
        ("check --jsno", 2, "unrecognized"),
        ("--jsno", 2, "unrecognized"),
    ],
)
def test_run_goes_wrong(words, status, message, tmp_path):
    (tmp_path / "fails.py").write_text("1 / 0")
    done = python("-m", "devctx", *words.split(), check=False, cwd=tmp_path)
    assert done.returncode == status and message in done.stderr
    assert ("Traceback" in done.stderr) == (status == 1)


@pytest.mark.parametrize("command", ["", "check", "run", "watch"])
def test_each_command_has_help(command):
    assert "commands:" in python("-m", "devctx", *command.split(), "--help").stdout


@pytest.mark.gpu
def test_only_fails_for_a_thread_that_outlives_the_main_one(tmp_path):
    (tmp_path / "late.py").write_text(
        "import threading, torch\n"
        "def work(): threading.main_thread().join(), torch.empty(1, device='cuda:0')\n"
        "threading.Thread(target=work).start()"
    )
    done = python("-m", "devctx", "watch", "--only", "cpu", tmp_path / "late.py", check=False)
    assert done.returncode == 1 and "does not allow a context on cuda:0" in done.stderr
