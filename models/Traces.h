#pragma once

#include <string>

namespace lfc::models {

/// What the PyTorch front end has made, as JSON. Empty for a native family, and for cross-entropy.
struct Traces {
  std::string model, loss, teacher;
};

} // namespace lfc::models
