#include "runtime/device/cuda/Library.h"

#include "runtime/support/Error.h"

#include <dlfcn.h>

#include <cstdlib>

namespace lfc::runtime::cuda {

Library::Library(std::string fileName, std::string productName)
    : file(std::move(fileName)), product(std::move(productName)),
      library(dlopen(file.c_str(), RTLD_NOW)) {
  if (library)
    return;
  std::string cause = dlerror(), places = "the loader's path";
  for (const char *root : std::initializer_list<const char *>{
           std::getenv("CUDA_HOME"), std::getenv("CUDA_PATH"), "/usr/local/cuda"}) {
    if (!root)
      continue;
    library = dlopen(fmt::format("{}/lib64/{}", root, file).c_str(), RTLD_NOW);
    if (library)
      return;
    places += fmt::format(", {}/lib64", root);
  }
  throw InputError("cannot open {} (looked in {}: {}); install {}, add its folder to "
                   "LD_LIBRARY_PATH, or compile with target=cpu",
                   file, places, cause, product);
}

void *Library::symbol(const char *name) const {
  void *address = dlsym(library, name);
  if (!address)
    throw InputError("{} lacks the function {}; update {}", file, name, product);
  return address;
}

} // namespace lfc::runtime::cuda
