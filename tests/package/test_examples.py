"""The examples and the benchmarks run."""

import json

import pytest

from ..support import ROOT, driver, python


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        (
            "mixed.py cpu",
            ["torch on cpu -> numpy on cpu: [1. 2. 3.], shared: True", "contexts: none"],
        ),
        ("benchmark.py cpu --size 64", ["numpy   ", "torch   ", "jax     ", "ratio"]),
        pytest.param("benchmark.py cpu --size 64", ["paddle  "], id="paddle"),
        ("scatter.py", ["numpy   x.grad [1.0, 0.0, 1.0, 0.0]  updates.grad [0.0, 1.0, 1.0]"]),
    ],
)
def test_the_examples(command, lines):
    printed = python(*command.split(), cwd=ROOT / "examples").stdout
    assert all(line in printed for line in lines), printed


@pytest.mark.gpu
def test_the_benchmark_example():
    done = python("examples/benchmark.py", f"cuda:{driver.FAR}", "--size", "64")
    assert all(f"{name} " in done.stdout for name in ("torch", "cupy"))
    assert f"contexts: cuda:{driver.FAR}\n" in done.stdout


@pytest.mark.gpu(4)
def test_each_torchrun_rank_has_a_context_on_its_own_gpu_only(tmp_path):
    script = tmp_path / "checked.py"
    script.write_text(
        "import os, pathlib, runpy, sys\n"
        f"sys.path.insert(0, {str(ROOT)!r})\n"
        "from tests.support import driver\n"
        "runpy.run_path('examples/distributed.py', run_name='__main__')\n"
        "pathlib.Path(__file__).with_name(os.environ['RANK']).write_text(str(driver.contexts()))\n"
    )
    launch = (
        "-m torch.distributed.run --nproc-per-node 4 --rdzv-backend c10d --local-addr 127.0.0.1"
    )
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    done = python(*launch.split(), "--rdzv-endpoint", "127.0.0.1:0", script, env=loopback)
    for rank in range(4):
        assert (tmp_path / str(rank)).read_text() == f"[{rank}]"
        assert f"rank {rank}: cuda:{rank}, contexts ['cuda:{rank}'], sum of ranks 6" in done.stdout


@pytest.mark.gpu(2)
def test_the_gpu_benchmarks_run_and_say_what_they_ran_on():
    done = python(
        "-m", "benchmarks", "--json", "--rounds", "1", "--only", "gpu", "--only", "contexts"
    )
    timed, counted = json.loads(done.stdout)["groups"].values()
    assert ("simulated" in timed["on"]) == driver.SIMULATED
    assert sum(row["limit"] is not None for row in timed["rows"]) == 32
    assert [row["contexts"] for row in counted["rows"][:2]] == [[], [1]]
