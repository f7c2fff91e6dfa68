// Where lfc's Python package is, and the interpreter for it.

#pragma once

#include "runtime/support/Subprocess.h"

namespace lfc {

inline std::string interpreter() {
  if (const char *chosen = std::getenv("LFC_PYTHON"); chosen && *chosen)
    return chosen;
  // A build has an environment of its own, and pip puts lfc beside the Python that it serves.
  fs::path folder = thisProgram().parent_path();
  for (const fs::path &own : {folder.parent_path() / "venv/bin/python", folder / "python3"})
    if (fs::exists(own))
      return own;
  return "python3";
}

/// Started as a folder, Python imports nothing from the working directory.
inline std::vector<std::string> pythonCommand(std::vector<std::string> arguments) {
  fs::path installed = thisProgram().parent_path().parent_path() / "share/lfc/python";
  arguments.insert(arguments.begin(),
                   {interpreter(), fs::exists(installed) ? installed : fs::path(LFC_PYTHON_ROOT)});
  return arguments;
}

} // namespace lfc
