"""`lfc import --run`: runs a launch script in Bash, with stand-ins that record its launches."""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from lfc import InputError
from lfc.megatron.launches import TELLING_FLAGS, Launch, only_launch

_SECONDS = 120
_SECONDS_FOR_BACKGROUND = 2
# These never run. The others do, unless they are given a model's flags.
_LAUNCHERS = "torchrun deepspeed msrun accelerate mpirun mpiexec srun sbatch ssh pdsh docker"
_OTHERS = "python python3 nohup sudo env timeout setsid stdbuf taskset numactl"

# Every Bash that the script starts reads this first. The stand-ins are functions, which come before
# any PATH that the script sets. One that is called by its path is defined just before the call.
_STAND_INS = r"""
_lfc_stand_in() {
  local _word _at=0 _name=${1##*/}
  for _word; do
    case ${_word%%=*} in @FLAGS@)
      printf '%s\0' "$PWD" "${WORLD_SIZE-}" "$@" >>"$LFC_LAUNCHES/$BASHPID.$RANDOM$RANDOM"
      return 0
    esac
  done
  case " @LAUNCHERS@ " in *" $_name "*) ;; *)
    case " $* " in *" torch.distributed."* | *[\ /]pretrain_*.py\ *) return 0; esac
    case $_name in python*) local -x PATH=${PATH//"$LFC_STAND_INS:"}; esac
    command "$@"
    return
  esac
  case $_name in ssh | pdsh | docker) return 0; esac
  for _word; do
    _at=$((_at + 1))
    case ${_word##*/} in
      bash | sh) bash "${@:_at+1}"; return ;;
      *.sh | *.slurm | *.sbatch) bash "${@:_at}"; return ;;
    esac
  done
}
_lfc_define() { eval "function $1 { _lfc_stand_in $1 \"\$@\"; }"; }
_lfc_watch() {
  local - IFS=$' \t\n' _word _path
  set -f +ux
  for _word in $1; do
    case $_word in
      exec) case $1 in exec\ [!0-9\<\>\&]*) exec() { "$@"; exit; }; esac; continue ;;
      *=*) continue ;;
      *[!-\"\$\{\}/.~_[:alnum:]]*) return 0 ;;
    esac
    _path=$(eval "set -- $_word; printf %s \"\$1\"" 2>/dev/null) || return 0
    case $_path in *[!-/._[:alnum:]]*) return 0; esac
    case " @LAUNCHERS@ @OTHERS@ " in *" ${_path##*/} "*) _lfc_define "$_path"; esac
    case ${_path##*/} in python3.*) _lfc_define "$_path"; esac
    return 0
  done
}
for _lfc_name in @LAUNCHERS@ @OTHERS@; do _lfc_define $_lfc_name; done
sh() { bash "$@"; }
set -T
trap 'case $BASH_COMMAND in *[/\$]* | exec\ * | python3.*) _lfc_watch "$BASH_COMMAND"; esac' DEBUG
"""


def _write_stand_ins(folder: Path, bash: str) -> dict[str, str]:
    """Returns the script's environment. What is not Bash finds the stand-ins on its PATH."""
    text = _STAND_INS.replace("@FLAGS@", " | ".join(TELLING_FLAGS))
    text = text.replace("@LAUNCHERS@", _LAUNCHERS).replace("@OTHERS@", _OTHERS)
    (folder / "stand_ins.sh").write_text(text)
    for name in ("bin", "launches"):
        (folder / name).mkdir()
    for name in (*_LAUNCHERS.split(), "python", "python3"):
        (folder / "bin" / name).write_text(f'#!{bash}\n{name} "$@"\n')
        (folder / "bin" / name).chmod(0o700)
    return os.environ | {
        "BASH_ENV": str(folder / "stand_ins.sh"),
        "LFC_LAUNCHES": str(folder / "launches"),
        "LFC_STAND_INS": str(folder / "bin"),
        "PATH": f"{folder / 'bin'}:{os.environ.get('PATH', os.defpath)}",
    }


def _run(command: list[str], environment: dict[str, str], log: Path) -> None:
    """Leaves none of the script's processes. Each holds a pipe open for as long as it lives."""
    watched, held = os.pipe()
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[held],
            start_new_session=True,
        )
    os.close(held)
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        process.wait(_SECONDS)
        select.select([watched], [], [], _SECONDS_FOR_BACKGROUND)
    except subprocess.TimeoutExpired as error:
        raise InputError(
            f"{command[1]} had not ended after {_SECONDS} s; take out what it waits for or repeats"
        ) from error
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(watched)
        signal.signal(signal.SIGTERM, handler)


def run_launch(file: Path, given: list[str]) -> Launch:
    """`given` are the script's own arguments."""
    if not (bash := shutil.which("bash")):
        raise InputError("--run needs bash, which is not on the PATH; install it")
    launches = []
    with tempfile.TemporaryDirectory(prefix="lfc-import-") as name:
        folder = Path(name)
        _run([bash, str(file), *given], _write_stand_ins(folder, bash), folder / "log")
        for record in sorted((folder / "launches").iterdir()):
            here, world_size, *words = os.fsdecode(record.read_bytes()).split("\0")[:-1]
            launches.append(Launch(words, world_size, here, f"`{' '.join(words)[:200]}`"))
        said = (folder / "log").read_text(errors="replace").splitlines()[-10:]
    return only_launch(launches, file, "\n  ".join([". It printed:", *said]) if said else "")
