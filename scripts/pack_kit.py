#!/usr/bin/env python3
"""Packs lfc-run, the staged checks and the benchmarks into a folder for a machine with a GPU.

    build/venv/bin/python scripts/pack_kit.py build/kit

There, `kit/run` runs them. It needs no compiler and no network; see docs/gpu-kit.md.
"""

import argparse
import json
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from kit import Record

ROOT = Path(__file__).resolve().parents[1]
BENCH = ROOT / "test/bench"
# What even the smallest Ubuntu 24.04 has. They must stay the machine's own, as its driver and
# PyTorch may need newer ones than lfc-run does.
SYSTEM_LIBRARIES = {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "libstdc++"}
ENTRY = """#!/usr/bin/env python3
import sys

sys.dont_write_bytecode = True
from kit.slices import main

sys.exit(main())
"""


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {' '.join(map(str, command))} failed:\n{done.stderr.strip()}")
    if "--finish" in done.stderr:
        sys.exit(
            f"error: a kit holds machine code, so it needs the vendor's compiler:\n{done.stderr}"
        )
    return done.stdout


def needed_libraries(program: Path) -> dict[str, Path]:
    """By the name that the loader asks for."""
    found = re.findall(r"^\s*(\S+) => (/.*) \(0x", output_of("ldd", program), re.M)
    return {name: Path(file) for name, file in found if name.split(".")[0] not in SYSTEM_LIBRARIES}


def mib_in(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 2**20


class Packer:
    def __init__(self, folder: Path, programs: Path, target: str) -> None:
        self.folder, self.programs, self.target = folder, programs, target
        self.lfc = programs / "lfc"

    def add_programs(self) -> None:
        for name in ["bin", "lib", "bench"]:
            (self.folder / name).mkdir()
        shutil.copy(self.programs / "lfc-run", self.folder / "bin")
        for name, file in needed_libraries(self.programs / "lfc-run").items():
            shutil.copy(file, self.folder / "lib" / name)
        for name in ["compare.py", "peers.py", "jax_model.py", "trl_peer.py"]:
            shutil.copy(BENCH / name, self.folder / "bench")
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "scripts/kit", self.folder / "kit", ignore=caches)
        (self.folder / "run").write_text(ENTRY)
        (self.folder / "run").chmod(0o755)

    def add_suite(self, only: str | None) -> list[Record]:
        suite = self.folder / "suite"
        command = [str(self.lfc), "targets", "--check", self.target, "--stage", str(suite)]
        if subprocess.run(command + (["--only", only] if only else [])).returncode:
            sys.exit("error: the checks could not be staged")
        return [
            {"name": check["name"], "ranks": check["ranks"], "runs": not check["status"]}
            for check in json.loads((suite / "suite.json").read_text())["checks"]
        ]

    def stage(self, workload: Path, name: str, target: str, *settings: str) -> Record:
        """Returns what `lfc inspect` says of it."""
        staged = self.folder / "staged" / name
        output_of(self.lfc, "train", workload, f"target={target}", *settings, "--stage", staged)
        facts: Record = json.loads(output_of(self.lfc, "inspect", staged, "--json"))
        print(f"{name:<21}staged, for {facts['peak_bytes'] / 2**30:.1f} GiB", file=sys.stderr)
        return facts

    def add_benchmark(self, workload: Path) -> Record:
        name, recipe = workload.stem, yaml.safe_load(workload.read_text())
        is_tuning = recipe.get("task") == "sft"
        if is_tuning:
            config = json.loads((workload.parent / recipe["model"] / "config.json").read_text())
            with tempfile.TemporaryDirectory() as scratch:
                sizes = [
                    f"--count={recipe['steps'] * recipe['global_batch_size']}",
                    f"--longest={recipe['seq_length']}",
                    f"--vocabulary={config['vocab_size']}",
                ]
                output_of(sys.executable, BENCH / "samples.py", f"{scratch}/samples", *sizes)
                facts = self.stage(workload, name, self.target, f"data.path={scratch}/samples")
        else:
            facts = self.stage(workload, name, self.target)
        recipe |= {"model": f"../staged/{name}/model", "target": self.target}
        (self.folder / "bench" / workload.name).write_text(yaml.safe_dump(recipe))
        return {
            "name": name,
            "is_tuning": is_tuning,
            # Fine-tuning's step depends on its samples, which a prediction does not know.
            "predicted_seconds": None if is_tuning else facts["predicted"]["step_seconds"],
        }

    def add_sweep(self, workload: Path) -> str:
        self.stage(workload, workload.stem, self.target, "kernels=own")
        return workload.stem

    def gpus(self) -> dict[str, str]:
        """By their usable memory, the targets of the GPUs that have this one's chip."""
        vendor = re.escape(self.target.partition(":")[0])
        others = re.findall(rf"^{vendor}:\S+", output_of(self.lfc, "targets"), re.M)
        descriptions = {
            name: yaml.safe_load(output_of(self.lfc, "targets", name))
            for name in [self.target, *others]
        }
        return {
            description["memory"]: name
            for name, description in descriptions.items()
            if description["chip"] == descriptions[self.target]["chip"]
        }

    def add_fill(self, workload: Path, gpu: str, memory: str) -> Record:
        """Finds the largest batch that fits by the secant method, as memory is nearly linear."""
        recipe = yaml.safe_load(workload.read_text())
        memory = recipe.get("memory_limit", memory)
        if not (size := re.fullmatch(r"([\d.]+) ?([KMG])iB", str(memory))):
            sys.exit(f"error: the memory to fill is {memory}, but must be in KiB, MiB or GiB")
        limit = float(size[1]) * 1024 ** (1 + "KMG".index(size[2]))
        tried: dict[int, Record] = {}
        batch = recipe["micro_batch_size"]
        while batch not in tried:
            name = f"fill-{Path(gpu).name.rpartition(':')[2]}-{batch}"
            settings = [f"micro_batch_size={batch}", f"global_batch_size={batch}"]
            settings += ["recompute=none", "memory_limit=none"]
            facts = self.stage(workload, name, gpu, *settings)
            tried[batch] = {"name": name, "gpu": gpu, "bytes": facts["peak_bytes"]}
            if len(tried) == 1:
                batch *= 2
                continue
            earlier = list(tried)[-2]
            slope = (tried[batch]["bytes"] - tried[earlier]["bytes"]) / (batch - earlier)
            if slope > 0:
                batch = max(1, batch + int((limit - tried[batch]["bytes"]) // slope))
        fitting = [each for each in tried.values() if each["bytes"] <= limit]
        if not fitting:
            sys.exit(f"error: no batch of {workload} fits {memory}; give it a smaller model")
        fullest = max(fitting, key=lambda each: each["bytes"])
        for each in tried.values():
            if each is not fullest:
                shutil.rmtree(self.folder / "staged" / each["name"])
        return fullest


def commit() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    found = shutil.which("git") and subprocess.run(command, capture_output=True, text=True).stdout
    return (found or "unknown").strip()


def pack(folder: Path, args: argparse.Namespace) -> None:
    packer = Packer(folder, args.bin.resolve(), args.target)
    packer.add_programs()
    fill = args.workloads / "fill.yaml"
    gpus = packer.gpus() if fill.exists() else {}
    contents = {
        "id": secrets.token_hex(4),
        "commit": commit(),
        "target": args.target,
        "checks": packer.add_suite(args.checks),
        "benchmarks": list(map(packer.add_benchmark, sorted(args.workloads.glob("gpu-*.yaml")))),
        "sweeps": list(map(packer.add_sweep, sorted(args.workloads.glob("sweep-*.yaml")))),
        "fills": [packer.add_fill(fill, gpu, memory) for memory, gpu in gpus.items()],
    }
    (folder / "kit.json").write_text(json.dumps(contents, indent=1) + "\n")
    parts = ", ".join(f"{n} {mib_in(folder / n):.1f}" for n in ["bin", "lib", "suite", "staged"])
    size = mib_in(folder)
    if args.most_mib is not None and size >= args.most_mib:
        sys.exit(
            f"error: the kit takes {size:.1f} MiB ({parts}), but must stay under --most-mib "
            f"{args.most_mib:g}; name fewer --checks, or a folder of fewer --workloads"
        )
    print(f"{size:.1f} MiB ({parts}); beside the GPU, run: {args.folder}/run", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--target", default="cuda:sm_90")
    parser.add_argument("--bin", type=Path, default=ROOT / "build/bin", help="lfc and lfc-run")
    parser.add_argument("--checks", metavar="NAMES", help="just these, with commas between")
    parser.add_argument(
        "--workloads",
        type=Path,
        default=BENCH / "workloads",
        help="has gpu-*.yaml, sweep-*.yaml and fill.yaml",
    )
    parser.add_argument("--most-mib", type=float, help="fail at this size")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists; remove it, or name another folder")
    if not args.workloads.is_dir():
        parser.error(f"--workloads {args.workloads} is no folder")
    if not (args.bin / "lfc").exists():
        parser.error(f"there is no {args.bin / 'lfc'}; run scripts/setup.sh, or set --bin")

    args.folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder.parent) as scratch:
        draft = Path(scratch, "kit")
        draft.mkdir()
        pack(draft, args)
        draft.rename(args.folder)


if __name__ == "__main__":
    main()
