"""The staged conformance suite. test_vendors.py has it on other vendors' mocks."""

import json
import shutil

import yaml

from harness import PROGRAMS, snapshot

CHECKS = ["attention-packed", "attention-dropout", "attention-cache", "experts-uneven"]


def check(project, *more, status):
    project.run(project / "lfc-run", "--check", "suite", "-o", "found.json", *more, status=status)
    return {
        each["name"]: each for each in json.loads((project / "found.json").read_text())["checks"]
    }


def test_lfc_run_alone_passes_a_staged_suite_and_finds_planted_faults(project):
    names = ",".join(CHECKS)
    project.run(
        "lfc", "targets", "--check", "emulated:cuda:sm_90", "--only", names, "--stage", "suite"
    )
    shutil.copy(PROGRAMS / "lfc-run", project / "lfc-run")
    project.environment["PATH"] = ""
    before = snapshot(project / "suite")
    found = check(project, status=0)
    assert {name: each["status"] for name, each in found.items()} == dict.fromkeys(CHECKS, "passed")
    assert snapshot(project / "suite") == before

    # First moments that are 5% too large; a server that is given one wrong token.
    for name in ["attention-packed", "experts-uneven"]:
        file = project / "suite" / name / "run.yaml"
        settings = yaml.safe_load(file.read_text())
        settings["optimizer"]["betas"] = [0.8945, 0.95]
        file.write_text(yaml.safe_dump(settings))
    file = project / "suite/attention-cache/requests.jsonl"
    requests = [json.loads(line) for line in file.read_text().splitlines()]
    requests[-1]["score"][0][-2] ^= 1
    file.write_text("".join(json.dumps(request) + "\n" for request in requests))
    found = check(project, "--only", "attention-packed,experts-uneven,attention-cache", status=1)
    assert [each["status"] for each in found.values()] == ["failed"] * 3
    assert all(each["tolerance"] < each["error"] < 0.1 for each in found.values())

    project.refuses(["lfc-run", "--check", "suite", "--only", "kernels"], "kernels,", CHECKS[0])
    manifest = json.loads((project / "suite/suite.json").read_text())
    experts = manifest["checks"][-1]["expected"]
    empty = [
        name for name, wanted in experts.items() if ".w2." in name and not any(wanted["values"])
    ]
    assert 8 < len(empty) < 56
    for change, cause in [
        ({"format_version": 2}, "its version is 2"),
        ({"checks": [manifest["checks"][0] | {"expected": {}}]}, "expects nothing"),
        ({"checks": [manifest["checks"][0] | {"name": "../x"}]}, "../x"),
    ]:
        (project / "suite/suite.json").write_text(json.dumps(manifest | change))
        project.refuses(["lfc-run", "--check", "suite"], cause, "--stage")


def test_bad_usage_is_refused(project):
    project.refuses(["lfc-run", "--check"], "--stage DIR")
    project.refuses(["lfc-run", "--check", "."], "no suite.json")
    project.refuses(["lfc-run", "--check", ".", "steps=2"], "steps=2")
    project.refuses(["lfc-run", "--check", ".", "--only"], "needs a value")
    stage = ["lfc", "targets", "--check", "emulated:generic", "--stage"]
    project.refuses([*stage, "."], "no empty folder")
    project.refuses([*stage, "new", "--compile-only"], "--compile-only")
