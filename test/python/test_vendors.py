"""Other vendors' routes, and the runtime's binding to their libraries, which mocks stand in for."""

import json
import re
import signal
import subprocess
import sys

import pytest
import yaml

import capabilities
import hardware_matrix
from harness import HAS_CUDA, PROGRAMS, ROOT, layout
from processes import RUN, finish, start

MOCKS = PROGRAMS.parent / "test/device/mock"
SDKS = {
    "musa": ("MUSA_HOME", "bin/mcc", ["libmusa.so", "libmublas.so", "libmccl.so"]),
    "maca": ("MACA_PATH", "mxgpu_llvm/bin/mxcc", ["libmcruntime.so", "libmcblas.so", "libmccl.so"]),
}


def install(project, vendor, compiler=True):
    variable, program, libraries = SDKS[vendor]
    mock = MOCKS / f"mock_{vendor.upper()}/lib{vendor.upper()}.so"
    if not mock.exists():
        pytest.skip("the mocks are built only with the CUDA toolkit's headers")
    sdk = project / vendor
    for folder in [sdk / "lib", (sdk / program).parent]:
        folder.mkdir(parents=True, exist_ok=True)
    for name in libraries:
        (sdk / "lib" / name).unlink(missing_ok=True)
        (sdk / "lib" / name).symlink_to(mock)
    if compiler:
        script = ROOT / "test/python/vendor_compiler.py"
        (sdk / program).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n')
        (sdk / program).chmod(0o755)
    project.environment[variable] = str(sdk)


def describe(project, name="card.yaml", **keys):
    (project / name).write_text(yaml.safe_dump(keys))
    return name


def check(project, target, names, *more, status=0):
    project.run("lfc", "targets", "--check", target, "--only", names, *more, status=status)
    report = json.loads((project / "conformance.json").read_text())
    return report, {check["name"]: check["status"] for check in report["checks"]}


def assert_trained_as_on_the_cpu(project):
    project.train("target=cpu", "parallel.dp=1", "output=cpu")
    for key in ["loss", "grad_norm"]:
        assert project.metrics(key) == pytest.approx(project.metrics(key, "cpu"), rel=2e-5)


def test_an_artifact_is_finished_where_the_compiler_is(project):
    project.add_model("qwen2", num_hidden_layers=1)
    project.add_tokens()
    install(project, "musa", compiler=False)
    note = project.lfc("compile", "target=musa:mp_22", layout(dp=2), "-o", "x.lfc").stderr
    assert "musa/bin/mcc" in note and "--finish" in note
    project.refuses(["lfc-run", "x.lfc"], "lfc-run x.lfc --finish")
    project.refuses(["lfc-run", "x.lfc", "--finish"], "musa/bin/mcc", "mcc on PATH", "MUSA_HOME")
    project.refuses_to_train(["target=musa:mp_22"], "no compiler for musa:mp_22")

    install(project, "musa")
    project.run("lfc-run", "x.lfc", "--finish")
    project.run("lfc-run", "x.lfc")
    assert_trained_as_on_the_cpu(project)


def test_a_signal_saves_ranks_whose_driver_has_a_thread(project):
    project.add_model("qwen2", num_hidden_layers=1)
    project.add_tokens()
    install(project, "musa")
    project.lfc("compile", "target=musa:mp_22", layout(dp=2), "-o", "x.lfc")
    with start(project, RUN, "x.lfc", "steps=10000000") as process:
        try:
            assert any(line.startswith("training ") for line in process.stderr)
            # Frozen, the supervisor cannot read the signal before the driver's thread takes it.
            for sent in [signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT]:
                process.send_signal(sent)
            assert "saved" in finish(process, 75)
        finally:
            process.kill()


def test_arguments_pass_in_a_buffer_where_the_description_says_so(project):
    project.add_model("llama", num_hidden_layers=1)
    project.add_tokens()
    install(project, "maca")
    project.environment["MOCK_SDK_TAKES_A_BUFFER"] = "1"
    project.configure(target=describe(project, like="maca:c500", driver={"arguments": "buffer"}))
    project.train()
    assert_trained_as_on_the_cpu(project)

    describe(project, like="maca:c500", driver={"arguments": "pointers"})
    assert "could not launch" in project.train("output=other", status=1)


def test_the_machines_card_is_found_and_a_wrong_one_refused(llama):
    install(llama, "maca", compiler=False)
    listing = llama.run("lfc", "targets").stdout.partition("This machine:")[2]
    assert "maca:xcore1000  2 x Mock GPU, version 10.0" in listing
    assert "libamdhip64.so" in listing
    assert llama.inspect("target=auto")["target"] == "maca:xcore1000"

    for keys, causes in [
        ({"versions": ["15.0"]}, ["version 15.0", "Mock GPU has version 10.0"]),
        (
            {"driver": {"files": "{sdk}/libx.so"}},
            ["maca/libx.so", "/opt/maca/libx.so", "MACA_PATH"],
        ),
        ({"driver": {"symbols": {"pin": ["mcA", "mcB"]}}}, ["mcA or mcB", "driver.symbols.pin"]),
    ]:
        llama.refuses_to_train([f"target={describe(llama, like='maca:c500', **keys)}"], *causes)


def test_the_suite_finds_a_librarys_fault_and_a_description_may_list_it(project):
    install(project, "maca")
    project.environment |= {"MOCK_SDK_DROPS_A_MATRIX": "1", "LFC_CHECK_LIBRARIES": "0"}
    names = "products-bf16,products-batched,attention"
    report, statuses = check(project, "maca:xcore1000", names, status=1)
    assert (report["how"], report["device"]["name"]) == ("hardware", "Mock GPU")
    assert list(statuses.values()) == ["passed", "failed", "unsupported"]

    file = describe(project, like="maca:c500", known_failures={"products-batched": "one is lost"})
    report, statuses = check(project, file, "products-batched")
    assert statuses == {"products-batched": "known failure"}
    assert "one is lost" in report["checks"][0]["detail"]


def test_the_first_load_finds_a_librarys_fault(llama, tmp_path_factory):
    install(llama, "maca")
    llama.configure(target="maca:xcore1000", optimizer={"name": "muon", "lr": 0.01})
    cache = tmp_path_factory.mktemp("unchecked")
    llama.environment |= {"MOCK_SDK_DROPS_A_MATRIX": "1", "LFC_CACHE": str(cache)}
    llama.refuses_to_train([], "the BLAS of maca:xcore1000 differs", "batched")
    del llama.environment["MOCK_SDK_DROPS_A_MATRIX"]
    assert "81920 MiB of GPU memory are free" in llama.train()


def test_the_suite_says_what_it_cannot_check(project):
    project.refuses(["lfc", "targets", "--check", "rocm:gfx942"], "libamdhip64", "--compile-only")
    project.refuses(["lfc", "targets", "--check", "cpu"], "name a GPU")
    project.refuses(["lfc", "targets", "--check", "rocm:gfx942", "--only", "x"], "kernels-bf16")
    file = describe(project, like="rocm:gfx942", known_failures={"kernel": "why"})
    project.refuses(["lfc", "targets", "--check", file], "known_failures", "names kernel,")
    report, statuses = check(project, "musa:mp_31", "send-receive", "--compile-only")
    assert (report["how"], statuses) == ("compiled", {"send-receive": "only compiled"})


def test_each_kind_of_check_compiles_for_the_target_that_has_them_all(project):
    """Packing the GPU kit compiles every one."""
    if not HAS_CUDA:
        pytest.skip("no CUDA toolkit")
    names = "kernels-dropout,kernels-cache,products-fp8-blocks,attention-latent,attention-gemma2,"
    names += "experts-fp8,permute,muon-owners,lora,dpo,layouts"
    _, statuses = check(project, "cuda:sm_90", names, "--compile-only")
    assert statuses == dict.fromkeys(names.split(","), "only compiled")


def test_the_capability_table_has_a_row_for_each_check(project):
    refusal = project.run("lfc", "targets", "--check", "rocm:gfx942", "--only", "x", status=2)
    page = capabilities.PAGE.read_text().splitlines()
    table = capabilities.read_table([line for line in page if line.startswith("|")])
    assert list(table) == refusal.stderr.partition("the checks are ")[2].strip().split(", ")


def test_the_widest_warp_and_least_shared_memory_conform_under_emulation(project):
    report, statuses = check(project, "emulated:musa:mp_22", "kernels-dropout,kernels-experts")
    assert (report["how"], set(statuses.values())) == ("emulated", {"passed"})


def code_in(artifact):
    """The ELF files inside, each after the length of its vector."""
    data = artifact.read_bytes()
    starts = [found.start() for found in re.finditer(b"\x7fELF", data)]
    return [data[at : at + int.from_bytes(data[at - 4 : at], "little")] for at in starts]


@pytest.mark.parametrize(
    ("chip", "family", "precision"),
    [("gfx90a", "gpt2", "f32"), ("gfx942", "ernie4_5_moe", "fp8"), ("gfx950", "qwen3", "bf16")],
)
def test_an_hsaco_defines_each_kernel_and_needs_nothing(project, chip, family, precision):
    project.add_model(family)
    project.lfc("compile", f"target=rocm:{chip}", f"precision={precision}", "-o", "x.lfc")
    kernels = 0
    for code in code_in(project / "x.lfc"):
        (project / "x.hsaco").write_bytes(code)
        command = ["llvm-readelf-22", "--dyn-symbols", "--notes", project / "x.hsaco"]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert f"amdgcn-amd-amdhsa--{chip}" in listing
        assert listing.count(" UND ") == 1  # the null symbol
        assert listing.count(" FUNC ") == listing.count(".wavefront_size: 64") > 0
        kernels += listing.count(" FUNC ")
    assert kernels > 20


def test_nvcc_compiles_the_vendor_route(project):
    if not HAS_CUDA:
        pytest.skip("no CUDA toolkit")
    project.add_model("mixtral")
    settings = ["target=nvcc:sm_90", "precision=bf16"]
    source = project.lfc("compile", *settings, "--emit=source").stdout
    assert "#include <cuda_bf16.h>" in source and "LFC_ROUND_TO_BF16 __float2bfloat16" in source
    assert "--finish" not in project.lfc("compile", *settings, "-o", "x.lfc").stderr
    assert any(b".text.attention" in code for code in code_in(project / "x.lfc"))

    file = describe(project, like="nvcc:sm_90", code={"headers": ["absent.h"]})
    command = ["lfc", "compile", "recipe.yaml", f"target={file}", "-o", "y.lfc"]
    assert "absent.h" in project.run(*command, status=2).stderr


def test_a_printed_description_is_a_target_and_its_path_follows_the_recipe(llama):
    (llama / "my cards").mkdir()
    text = llama.run("lfc", "targets", "musa:s4000").stdout
    (llama / "my cards/a.yaml").write_text(text)
    assert llama.run("lfc", "targets", "my cards/a.yaml").stdout == text

    (llama / "my cards/recipe.yaml").write_text("model: ../model\ntarget: emulated:a.yaml\n")
    arguments = ["compile", "my cards/recipe.yaml", "seq_length=32", "--emit=source"]
    assert llama.run("lfc", *arguments).stdout.startswith("#define LFC_WARP_WIDTH 128")


def test_each_kind_of_hardware_gives_a_sound_description(project):
    files = sorted(hardware_matrix.FOLDER.glob("*.yaml"))
    assert files
    for file in files:
        (project / "target.yaml").write_text(hardware_matrix.job_for(file)["description"])
        shipped = project.run("lfc", "targets", yaml.safe_load(file.read_text())["target"]).stdout
        assert project.run("lfc", "targets", "target.yaml").stdout == shipped


def test_the_capability_table_claims_no_more_than_ran():
    def report(how, route="source", **statuses):
        checks = [
            {"name": name, "status": status}
            | {"calls_libraries": name in "fg", "fallback": "why" if name == "g" else None}
            for name, status in statuses.items()
        ]
        return {
            "target": "x:y",
            "how": how,
            "checks": checks,
            "description": {"code.route": [route]},
        }

    emulated = report("emulated", a="passed", b="passed", c="passed", d="unsupported")
    hardware = report("hardware", a="passed", b="known failure", c="only compiled")
    broken = report("emulated", a="failed", c="failed")
    page = "Words.\n\n"
    for new in [
        broken,
        emulated,
        hardware,
        broken,
        emulated,
        report("emulated", f="passed", g="passed"),
        report("emulated", "nvvm", h="passed"),
        report("compiled", e="only compiled", f="only compiled"),
    ]:
        page = capabilities.update(page, [new])
    assert page.splitlines()[:3] == ["Words.", "", "| Check | `x:y` |"]
    assert capabilities.read_table(page.splitlines()[2:]) == {
        "a": {"x:y": "run on hardware"},
        "b": {"x:y": "unsupported: fails on hardware"},
        "c": {"x:y": "emulated"},
        "d": {"x:y": "unsupported"},
        "e": {"x:y": "only compiled"},
        "f": {"x:y": "stand-in"},
        "g": {"x:y": "generated, emulated"},
        "h": {"x:y": "same IR"},
    }


@pytest.mark.parametrize("vendor", ["amd", "metax", "moore-threads-s4000", "moore-threads-s5000"])
@pytest.mark.long("amd")
def test_ernie_21b_fits_eight_of_each_vendors_cards(project, vendor):
    """The compiler refuses a plan that exceeds the card's usable memory."""
    config = json.loads((ROOT / "test/bench/models/ernie-moe/config.json").read_text())
    config |= {"num_hidden_layers": 28, "moe_layer_end_index": 27}
    (project / "config.json").write_text(json.dumps(config))
    project.run(
        "lfc", "compile", ROOT / f"examples/vendors/{vendor}.yaml", "model=.", "-o", "x.lfc"
    )
    found = json.loads(project.run("lfc", "inspect", "x.lfc", "--json").stdout)
    assert (found["parameters"], found["ranks"]) == (21_825_436_160, 8)


def test_several_ranks_need_a_collective_library(llama):
    file = describe(llama, "my card.v2.yaml", like="rocm:mi325x", collectives="none")
    command = ["lfc", "compile", "recipe.yaml", f"target={file}", layout(dp=2), "-o", "x.lfc"]
    llama.refuses(command, "2 ranks", "my-card-v2:gfx942", "collectives")
