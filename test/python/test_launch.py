"""Starting ranks: by lfc-run itself, and under launchers."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import PROGRAMS, snapshot
from processes import LOCAL_MPIRUN, MPIRUN, RUN, await_end, children, finish, start


@pytest.fixture
def pair(llama):
    """A project with x.lfc, an artifact of two ranks."""
    llama.configure(parallel={"dp": 2})
    llama.lfc("compile", "-o", "x.lfc")
    return llama


def refusal(project, *command, **variables):
    """The one error of a launch that must leave the folder as it was."""
    before = snapshot(project.folder)
    messages = finish(start(project, *command, **variables), 2)
    assert snapshot(project.folder) == before
    (error,) = [line for line in messages.splitlines() if "error: " in line]
    return error


def one_rank_each(*commands):
    words = [word for command in commands for word in [":", "-n", 1, *command]]
    return LOCAL_MPIRUN + words[1:]


def assert_matches_one_rank(project):
    project.train("parallel.dp=1", "output=alone")
    for key in ("loss", "grad_norm"):
        assert project.metrics(key) == pytest.approx(project.metrics(key, "alone"), rel=1e-5)


@contextlib.contextmanager
def endless_run(project):
    """Yields lfc-run, its mpirun and its ranks once they train. None of them may remain after."""
    with start(project, RUN, "x.lfc", "steps=10000000") as process:
        try:
            assert any(line.startswith("training ") for line in process.stderr)
            (mpirun,) = children(process.pid)
            ranks = children(mpirun)
            assert len(ranks) == 2
            yield process, mpirun, ranks
        finally:
            process.kill()
    await_end([mpirun, *ranks])


def test_local_ranks_speak_as_one_process(pair):
    done = pair.run("lfc-run", "x.lfc")
    assert done.stdout == ""
    assert done.stderr.count("training ") == done.stderr.count("finished") == 1
    assert "mpirun" not in done.stderr
    assert not list(pair.folder.rglob(".lfc-*"))
    assert_matches_one_rank(pair)


def test_local_ranks_listen_on_no_outside_interface(pair):
    loopback = {"0100007F", "00000000000000000000000001000000"}
    with endless_run(pair) as (process, mpirun, ranks):
        held = set()
        for pid in [process.pid, mpirun, *ranks]:
            for file in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    held.add(str(file.readlink()))
        sockets = [
            line.split()
            for table in Path("/proc/net").glob("tcp*")
            for line in table.read_text().splitlines()[1:]
        ]
    listening = {s[1].split(":")[0] for s in sockets if s[3] == "0A" and f"socket:[{s[9]}]" in held}
    assert listening
    assert listening <= loopback


def test_a_refusal_by_local_ranks_is_said_once_and_touches_nothing(pair):
    pair.run("lfc-run", "x.lfc")
    before = snapshot(pair.folder)
    messages = pair.run("lfc-run", "x.lfc", "seed=5", status=2).stderr
    assert messages.startswith("lfc-run: error: cannot resume")
    assert messages.count("error") == 1
    assert "mpirun" not in messages
    assert snapshot(pair.folder) == before


@pytest.mark.parametrize("sent", ["Ctrl-C", "SIGTERM", "SIGTERM to mpirun too"])
def test_a_signal_saves_all_ranks(pair, sent):
    with endless_run(pair) as (process, mpirun, _):
        if sent == "SIGTERM to mpirun too":
            os.kill(mpirun, signal.SIGTERM)
        os.killpg(process.pid, signal.SIGINT if sent == "Ctrl-C" else signal.SIGTERM)
        assert "mpirun" not in finish(process, 75)
    steps = pair.metrics("step")[-1] + 1
    assert "resuming" in pair.run("lfc-run", "x.lfc", f"steps={steps}").stderr


def test_a_second_ctrl_c_stops_at_once(pair):
    with endless_run(pair) as (process, _, ranks):
        os.kill(max(ranks), signal.SIGSTOP)  # so that no save can end first
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(0.1)
        assert "error" not in finish(process, -signal.SIGINT)


def test_ranks_die_with_their_parent(pair):
    with endless_run(pair) as (process, _, _):
        process.kill()
        assert "saved" not in finish(process, -signal.SIGKILL)


def test_a_lost_rank_ends_the_job(pair):
    with endless_run(pair) as (process, _, ranks):
        os.kill(ranks[1], signal.SIGKILL)
        assert "was ended by signal 9" in finish(process, 1)


def test_a_missing_mpirun_is_named(pair):
    assert "install Open MPI" in refusal(pair, RUN, "x.lfc", PATH=str(pair.folder))


def test_every_process_of_mpirun_may_compile(llama):
    llama.configure(parallel={"dp": 2})
    command = [*LOCAL_MPIRUN, "-n", 2, PROGRAMS / "lfc", "train", "recipe.yaml"]
    finish(start(llama, *command, LFC_CACHE=str(llama / "empty-cache")), 0)
    assert_matches_one_rank(llama)


@pytest.mark.parametrize(("compiled", "started"), [(2, 3), (2, 1), (1, 2)])
def test_the_wrong_rank_count_is_refused(llama, compiled, started):
    llama.lfc("compile", f"parallel.dp={compiled}", "-o", "x.lfc")
    error = refusal(llama, *LOCAL_MPIRUN, "-n", started, RUN, "x.lfc")
    assert f"for {compiled} rank" in error
    assert f"mpirun started {started}" in error


def test_ranks_that_differ_are_refused(pair):
    pair.lfc("compile", "seq_length=16", "-o", "y.lfc")
    for second, cause in [
        (["y.lfc"], "ranks 0 and 1 hold different artifacts"),
        (["absent.lfc"], "absent.lfc"),
        (["x.lfc", "seed=7"], "rank 1: it has `seed=7` where rank 0 has `seed=0`"),
    ]:
        assert cause in refusal(pair, *one_rank_each([RUN, "x.lfc"], [RUN, *second]))


def test_ranks_must_share_the_output_folder(pair):
    (pair / "disk").mkdir()
    own_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none disk && exec "$@"', "sh"]
    if subprocess.run([*own_disk, "true"], cwd=pair.folder, capture_output=True).returncode:
        pytest.skip("mount namespaces cannot be made here")
    command = [RUN, "x.lfc", "output=disk/runs/out"]
    error = refusal(pair, *one_rank_each(command, own_disk + command))
    assert "is not the folder that rank 0 sees" in error


@pytest.mark.parametrize(
    ("names", "size", "cause"),
    [
        (["RANK", "LOCAL_RANK", "WORLD_SIZE"], 4, "torchrun started 4"),
        (["RANK", "LOCAL_RANK", "WORLD_SIZE"], 2, "use mpirun or srun"),
        (["SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"], 4, "srun started 4"),
        (["SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"], 2, "--mpi=pmix"),
    ],
)
def test_other_launchers_are_recognised(pair, names, size, cause):
    def variables(rank):
        return dict(zip(names, map(str, [rank, rank, size]), strict=True))

    second = start(pair, RUN, "x.lfc", **variables(1))
    assert cause in refusal(pair, RUN, "x.lfc", **variables(0))
    assert finish(second, 2) == ""


@pytest.fixture
def two_hosts():
    """Two network namespaces that see only each other, by their addresses."""
    hosts = {f"10.0.0.{number}": f"lfc-{os.getpid()}-10.0.0.{number}" for number in (1, 2)}
    first, second = hosts.values()

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)

    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    with contextlib.ExitStack() as made:
        try:
            for name in hosts.values():
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)
            ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr}")
        for address, name in hosts.items():
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        yield hosts


def test_two_hosts_match_one_rank(pair, two_hosts):
    enter = pair / "enter"  # stands in for ssh
    enter.write_text(f"""#!/bin/sh
host=$1; shift
exec ip netns exec lfc-{os.getpid()}-$host unshare --uts sh -c "hostname host${{host##*.}}; $*"
""")
    enter.chmod(0o755)
    options = ["--mca", "plm_rsh_agent", enter, "--mca", "btl", "self,tcp", "--mca", "pml", "ob1"]
    command = [*MPIRUN, *options, "--host", ",".join(two_hosts), "-n", 2, RUN, "x.lfc"]
    finish(start(pair, enter, "10.0.0.1", *command), 0)
    assert_matches_one_rank(pair)
    counter = "/sys/class/net/wire/statistics/rx_bytes"
    received = int(subprocess.check_output([enter, "10.0.0.2", "cat", counter]))
    assert received > (pair / "model/model.safetensors").stat().st_size
