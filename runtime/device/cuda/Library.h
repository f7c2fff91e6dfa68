#pragma once

#include <string>

namespace lfc::runtime::cuda {

/// One of NVIDIA's shared libraries. It is never unloaded, as they do not all survive that.
/// Failures are InputErrors.
class Library {
public:
  /// Looks on the loader's path, then under CUDA_HOME, CUDA_PATH and /usr/local/cuda.
  /// `product` says what to install.
  Library(std::string file, std::string product);

  void *symbol(const char *name) const;
  void *handle() const { return library; }

private:
  std::string file, product;
  void *library = nullptr;
};

} // namespace lfc::runtime::cuda

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a declarator
#define LFC_QUOTE(text) #text
/// Declares a member that points to `library`'s function of the same name. Macros are expanded
/// first, so `cuMemAlloc` finds `cuMemAlloc_v2`, as a call through the header would.
#define LFC_IMPORT(name)                                                                           \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(library.symbol(LFC_QUOTE(name)))
// NOLINTEND(bugprone-macro-parentheses)
