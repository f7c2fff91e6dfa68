# ruff: noqa: F821 (lit provides `config` and `lit_config`)
import os

import lit.formats

config.name = "lfc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.test_exec_root = lit_config.params["scratch"]
config.environment["PATH"] = os.pathsep.join(
    [lit_config.params["programs"], lit_config.params["llvm_programs"], os.environ["PATH"]]
)
config.environment["LFC_CACHE"] = os.path.join(config.test_exec_root, "cache")
config.substitutions.append(("%plugin", lit_config.params["plugin"]))
if lit_config.params["cuda"]:
    config.available_features.add("cuda")
