"""Reading and running launch scripts, with Bash as the oracle."""

import os
import random
import re
import subprocess

import pytest

from lfc import InputError
from lfc.megatron.shell_running import run_launch
from lfc.megatron.shell_scripts import find_launch
from lfc.megatron.shell_values import require_known

GIVEN = ["one", "t wo"]
# In each, `run` stands for the training command.
FOLLOWED = [
    'A="x  y"; B=\'$A\'; run $A "$A" $B a"$A"b\\ c "" $NOTHING "$A $B" " $A" é"é"',
    'A=(1 "2 3"); A+=(4); run "${A[@]}" ${A[@]} "${A[*]}" ${#A[@]} ${A[1]} $A x"${A[@]}"y',
    'A=(); B=(""); run "${A[@]}" "${B[@]}" "$@" "$*" $12',
    "N=7; M=$[N-1]; run $((N / 2)) $(( (N + $M) % 4 * -2 )) $((2 ** N)) $(expr $N \\* 3)",
    'E=; : ${D:=d}; run ${E:-a} ${E-b} ${E:+c} ${D:+-x $D} $D ${2:-z} ${3:-"y z"} $#',
    "P=/a/b.c.d; run ${P##*/} ${P%.*} ${P%%.*} ${P#/} ${#P}",
    "A=a B=b C=c; run --x=$A/$B.x a$A-b/$B/$C ~/x [1]*3",
    "A=a B=b; D=$A/x-$B/$A.y; export E=$A/x-$B/$A.y; run $D $E",
    'A="\n  --x 1 \\\n  --y 2\n"; run $A \\\n  --z 3\\\n4',
    'S=b; case $S in a) X=1;; b|c) X=2;; *) X=3;; esac; [ "$S" = a ] && X=4 || Y=5; run $X $Y',
    'if [ "$1" = a -o 1 -gt 2 ]; then X=1; elif [[ ab == a* && ! -z x ]]; then X=2; fi; run $X',
    'add() { L+=" $1"; }; for i in 1 2; do add $i; done; shift; run $L $1',
    "cat <<E >/dev/null\nrun 'no\nE\nexport C='run a'; declare -a D=(b); eval $C $D &\nwait",
    'while [[ $# -gt 0 ]]; do case $1 in one) X=$2; shift 2;; *) shift;; esac; done; run "$X"',
    'until [ -z "$1" ]; do [ "$1" = one ] || break; X=1; shift; done; run $X $#',
    "for i in 1 2 3; do [ $i = 1 ] && continue; X+=$i; break; done; run $X",
    "((1 > 2)) || X=1; { Y=2; }; function f { local Z=3; run $X $Y $Z; }; f 2>&1",
    "L=6; f() { local L=2; g; }; g() { L=3; }; f; run $L",
    "L=6; ( L=2 ); true | { L=3; }; L=4 & L=5 cat /dev/null; run $L",
    'f() { if [ "$1" = big ]; then L=8; return; fi; L=2; }; f big; run $L',
    "L=1; true && L=2 && true >/dev/null | cat; run $L 2>/dev/null --more",
    "A=1 B=2\nC=3 # note\n\ntrue | cat | cat\nD=4 && true >/dev/null\nrun $A $B $C $D",
    "L=1; export L=2 M=$L; run $M",
    "set -euo pipefail; [ -d logs ] || mkdir logs; H=$(hostname); cd logs || exit 1; run 1",
    "L=1; if [ -f absent ]; then echo no; exit 1; fi; run $L; exit; run 2",
    'source "$(dirname "$0")/sizes.sh"; run $N',
    'N=3; sh -c "M=4; run $N \\$M"',
]
# With the line that the refusal names.
REFUSED = [
    ("L=6\n[ -f absent ] && L=2\nrun $L", 2),
    ("L=0\nfor i in {1..4}; do L=$((L + 2)); done\nrun $L", 2),
    ("L=0\nfor ((i = 0; i < 2; i++)); do L=1; done\nrun $L", 2),
    ("L=$(echo 4)\nM=$((L * 2))\nrun $M", 1),
    ("L=1\n((L++))\nrun $L", 2),
    ("L=1\nlet L=2\nrun $L", 2),
    ("L=1\nread L <<<2\nrun $L", 2),
    ("L=1\nprintf -v L 2\nrun $L", 2),
    ("declare -i L\nL=1+1\nrun $L", 1),
    ("declare -A H=([s]=2)\nrun ${H[s]}", 1),
    ("L=010\nrun $((L + 1))", 2),
    ("L=1,2\nIFS=,\nrun $L", 2),
    ("L=ab\nrun ${L/a/c}", 2),
    ("L=1\nsource absent.sh\nrun $L", 2),
    ("L=1\nf() { [ -f absent ] || return; L=2; }\nf\nrun $L", 2),
    ("run *.sh", 1),
    ("run 1 \\ \n--more", 1),
    ("L=1\nsh -c 'run $L'", 2),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """`torchrun` prints its words to a file."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/torchrun").write_text(
        f"#!/bin/sh\nprintf '%s\\0' torchrun \"$@\" >>{tmp_path}/launched\n"
    )
    (tmp_path / "bin/torchrun").chmod(0o700)
    (tmp_path / "sizes.sh").write_text("N=2")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(folder, script):
    (folder / "train.sh").write_text(re.sub(r"\brun ", "torchrun --num-layers ", script))
    return folder / "train.sh"


def by_bash(file):
    record = file.parent / "launched"
    record.write_text("")
    subprocess.run(
        ["bash", file, *GIVEN], capture_output=True, timeout=20, stdin=subprocess.DEVNULL
    )
    return record.read_text().split("\0")[:-1]


def by_reading(file):
    words = find_launch(file, GIVEN).words
    require_known("".join(words), "the test")
    return words


@pytest.mark.parametrize("script", FOLLOWED)
def test_reading_gives_what_bash_does(folder, script):
    file = write(folder, script)
    assert by_reading(file) == by_bash(file)


@pytest.mark.parametrize(("script", "line"), REFUSED)
def test_the_rest_is_refused_by_line_and_can_be_run(folder, script, line):
    file = write(folder, script)
    with pytest.raises(InputError, match=rf"train\.sh:{line}: .*--run"):
        by_reading(file)
    words = run_launch(file, GIVEN).words
    assert not (folder / "launched").exists()
    assert words == by_bash(file)


@pytest.mark.parametrize(
    "script",
    [
        "set -eu; PATH=$PWD/bin:$PATH; run 2",
        'B=$PWD/bin; X=1 "$B"/run 2',
        "exec bin/run 2",
        "nohup bin/run 2 >log 2>&1 &",
        "(sleep 0.2; run 2) & sleep 60 &",
        "nohup sh -c 'run 2'",
        "sh -c 'bin/run 2'",
        "srun -N 1 bash -c 'run 2'",
        "echo 'run $1' >inner.sh; mpirun -n 2 ./inner.sh 2",
        "L=$(python3 -c 'print(1 + 1)'); run $L",
    ],
)
def test_running_starts_no_launcher(folder, script):
    assert run_launch(write(folder, script), []).words[-2:] == ["--num-layers", "2"]
    assert not (folder / "launched").exists()


def draw_script(draw):
    def word():
        atoms = """a 1 2 $A $B ${A} "$B" '$A' ${A:-3} ${C:+$A} ${B:=4} "${R[@]}" ${R[1]} ${#R[@]} $1
            "$@" $# $((A+1)) / - . = "" ${A%1} "$A/$B" $(false) \\$ , : $C"""
        return "".join(draw.choices([*atoms.split(), '"x $A"', "\\\n"], k=draw.randint(1, 3)))

    def statement(depth):
        forms = ["A=W", "B=W", "C+=W", "R=(W W)", "R+=(W)", "export A=W B=W", "unset A", "shift"]
        forms += ["true", "false", "[ W = W ]", "[[ W == W ]]", "[ -f W ]", "echo W >/dev/null"]
        if depth:
            forms += ["S && S", "S || S", "S | S", "( S )", "{ S; }", "S\nS", "S && S || S"]
            forms += ["if S; then S; else S; fi", "for B in W W; do S; done", "! { S; }"]
            forms += ["f() { local A=W; S; }; f W", "case W in 1|a*) S;; *) S;; esac"]
        fill = {"W": word, "S": lambda: statement(depth - 1)}
        return "".join(fill[each]() if each in fill else each for each in draw.choice(forms))

    return "\n".join(["A=1", *(statement(2) for _ in range(3)), f'run {word()} $A "$B" {word()}'])


def test_random_scripts_are_read_rightly_or_refused(folder):
    """LFC_SCRIPTS asks for more."""
    count, read = int(os.environ.get("LFC_SCRIPTS", "200")), 0
    for seed in range(count):
        draw = random.Random(seed)
        script = draw_script(draw)
        if seed % 4 == 0:  # damaged
            at = draw.randrange(script.rindex("run "))
            script = script[:at] + draw.choice("\"'`$\\#(){}[];! \n") + script[at:]
        file = write(folder, script)
        try:
            words = by_reading(file)
        except InputError:
            continue
        if launched := by_bash(file):
            assert words == launched, script
            read += 1
    assert read > count / 4
