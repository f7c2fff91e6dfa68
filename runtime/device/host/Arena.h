#pragma once

#include <cstddef>
#include <cstdint>

namespace lfc::runtime::host {

/// Zeroed memory, on huge pages where the system grants them.
class Arena {
public:
  /// Throws InputError if this process cannot have that much.
  explicit Arena(uint64_t bytes);
  ~Arena();
  Arena(const Arena &) = delete;
  Arena &operator=(const Arena &) = delete;

  std::byte *data() const { return base; }
  uint64_t size() const { return bytes; }

private:
  uint64_t bytes;
  void *mapping = nullptr;
  std::byte *base = nullptr;
};

} // namespace lfc::runtime::host
