#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Twine.h"

#include <string>

namespace lfc::passes {

/// PEFT goes by the names of the loaded model. Each of `renamed` is a prefix, as SAVED=LOADED.
inline std::string loadedName(llvm::StringRef weight, llvm::ArrayRef<std::string> renamed) {
  for (llvm::StringRef pair : renamed)
    if (auto [saved, loaded] = pair.split('='); weight.starts_with(saved))
      return (loaded + weight.drop_front(saved.size())).str();
  return weight.str();
}

} // namespace lfc::passes
