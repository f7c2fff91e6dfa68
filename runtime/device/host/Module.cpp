#include "runtime/device/host/Module.h"

#include "runtime/support/Error.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace lfc::runtime::host {
namespace {

bool writeAll(int file, std::span<const uint8_t> bytes) {
  while (!bytes.empty()) {
    ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0)
      return false;
    bytes = bytes.subspan(written);
  }
  return true;
}

} // namespace

Module::Module(std::span<const uint8_t> code) : file(memfd_create("lfc-kernels", MFD_CLOEXEC)) {
  if (file < 0 || !writeAll(file, code)) {
    int cause = errno;
    close(file);
    throw InputError("cannot place the artifact's kernels in a memory file: {}",
                     std::strerror(cause));
  }
  path = fmt::format("/proc/self/fd/{}", file);
  library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    close(file);
    throw InputError("cannot load the artifact's kernels ({}); compile it again on this machine",
                     dlerror());
  }
}

Module::~Module() {
  dlclose(library);
  // A library can refuse to unload. Its path must then never come to name another.
  if (!dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD))
    close(file);
}

KernelFunction Module::kernel(const char *name) const {
  void *symbol = dlsym(library, name);
  if (!symbol)
    throw InputError("the artifact's code lacks its kernel '{}'; compile it again", name);
  return reinterpret_cast<KernelFunction>(symbol);
}

} // namespace lfc::runtime::host
