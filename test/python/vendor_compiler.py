"""Plays mcc and mxcc: compiles a vendor's source for test/device/mock/VendorSdk.cpp."""

import re
import subprocess
import sys
from pathlib import Path

SHIM = Path(__file__).resolve().parents[2] / "codegen/gpu/embedded/Shim.h"
ENTRY = """
[[gnu::visibility("default")]] extern const Entry entry_{name} asm("{name}");
const Entry entry_{name} = {{{count}, [](void *const *arguments, I64 blocks, int threads) {{
  auto body = [](void *const *p) {{ kernels::{name}({casts}); }};
  emulation::launch({{"{name}", body, U32(blocks), U32(threads), LFC_SHARED_BYTES, {cooperates}}},
                    arguments, 0, blocks);
}}}};
"""


def main(arguments):
    assert any(re.search("arch=(mp_22|xcore1000)$", argument) for argument in arguments)
    source = Path(arguments[-1]).read_text()
    text = (
        source.splitlines()[0] + "\n#define LFC_MAX_THREADS 1024\n#define LFC_SHARED_BYTES 65536\n"
    )
    text += f"{SHIM.read_text()}{source}\nnamespace lfc {{\n"
    text += "struct Entry { U64 count; void (*run)(void *const *, I64, int); };\n"
    for name, parameters, body in re.findall(
        r"^LFC_KERNEL\(\d+\)\s+(\w+)\((.*?)\) {(.*?)^}", source, re.M | re.S
    ):
        types = re.findall(r"(\w+) \*", parameters)
        casts = ", ".join(f"({kind} *)p[{index}]" for index, kind in enumerate(types))
        cooperates = str("__syncthreads" in body or "SHUFFLE" in body or "mma(" in body).lower()
        text += ENTRY.format(name=name, count=len(types), casts=casts, cooperates=cooperates)
    flags = "-xc++ - -std=c++17 -O1 -w -shared -fPIC -fvisibility=hidden -fno-strict-aliasing"
    output = arguments[arguments.index("-o") + 1]
    command = ["clang++-22", *flags.split(), "-fcf-protection=none", "-o", output]
    subprocess.run(command, input=text + "}\n", text=True, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
