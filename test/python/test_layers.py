"""scripts/check_layers.py, on small trees with planted faults."""

import pytest

from check_layers import problems

CLEAN = {
    "dialects/graph/Graph.h": "",
    "passes/fusion/Fuse.cpp": '#include "dialects/graph/Graph.h"\n#include "mlir/Pass/Pass.h"',
    "codegen/Writer.cpp": '#include "runtime/artifact/Artifact_generated.h"',
    "runtime/data/Data.h": "",
    "runtime/train/Train.h": '#include "runtime/data/Data.h"',
    "tools/python/lfc/__init__.py": "",
    "tools/python/lfc/commands.py": "from lfc.chat import masks",
    "tools/python/lfc/chat/masks.py": "from lfc import InputError\nfrom lfc.data.text import read",
    "tools/python/lfc/data/text.py": "",
}


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("runtime/data/Other.cpp", "#include <vector>", None),
        ("runtime/data/Other.cpp", '#include "dialects/graph/Graph.h"', "runtime may use only"),
        ("runtime/data/Other.cpp", "#include <llvm/ADT/APInt.h>", "has no LLVM"),
        ("codegen/Other.cpp", '#include "runtime/data/Data.h"', "codegen may use only"),
        ("tools/lib/Other.cpp", '#include "tools/lfc/Commands.h"', "tools/lib may use only"),
        ("runtime/data/Other.cpp", '#include "runtime/train/Train.h"', "a cycle of folders"),
        ("runtime/data/Data.h", '#include "runtime/train/Train.h"', "a cycle of files"),
        ("tools/python/lfc/data/text.py", "def f():\n  from ..chat import masks", "cycle of files"),
        ("tools/python/lfc/data/other.py", "import lfc.chat.masks", "a cycle of folders"),
    ],
)
def test_faults_are_found(tmp_path, name, text, problem):
    for file, contents in (CLEAN | {name: text}).items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(contents)
    found = "\n".join(problems(tmp_path))
    assert problem in found if problem else not found
