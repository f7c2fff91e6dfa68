#include "runtime/device/host/Module.h"

#include <dlfcn.h>

namespace lfc::runtime::host {

Module::Module(std::span<const uint8_t> code)
    : file({reinterpret_cast<const char *>(code.data()), code.size()}),
      library(dlopen(file.path().c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (!library)
    throw InputError("cannot load the artifact's kernels ({}); compile it again on this machine",
                     dlerror());
}

Module::~Module() {
  dlclose(library);
  // A library can refuse to unload. Its path must then never come to name another.
  if (dlopen(file.path().c_str(), RTLD_NOW | RTLD_NOLOAD))
    file.leaveOpen();
}

KernelFunction Module::kernel(const char *name) const {
  void *symbol = dlsym(library, name);
  if (!symbol)
    throw InputError("the artifact's code lacks its kernel '{}'; compile it again", name);
  return reinterpret_cast<KernelFunction>(symbol);
}

} // namespace lfc::runtime::host
