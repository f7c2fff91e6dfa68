// Files for tests, written without the code under test.

#pragma once

#include "runtime/support/Error.h"

#include <sys/resource.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace lfc::test {

namespace fs = std::filesystem;

class TempFolder {
public:
  TempFolder();
  TempFolder(const TempFolder &) = delete;
  TempFolder &operator=(const TempFolder &) = delete;
  ~TempFolder();

  const fs::path &path() const { return root; }
  std::string operator/(const std::string &name) const { return root / name; }

private:
  fs::path root;
};

/// While it lives, no file grows past `bytes`, as on a full disk.
class FileSizeLimit {
public:
  explicit FileSizeLimit(uint64_t bytes);
  FileSizeLimit(const FileSizeLimit &) = delete;
  FileSizeLimit &operator=(const FileSizeLimit &) = delete;
  ~FileSizeLimit() { setrlimit(RLIMIT_FSIZE, &usual); }

private:
  rlimit usual{};
};

/// Creates the folders on the way.
void put(const fs::path &path, const std::string &contents);
std::string get(const fs::path &path);
void flipLastByte(const fs::path &path);
/// The time and contents of everything under a folder.
std::map<std::string, std::string> snapshot(const fs::path &folder);

template <typename Value>
std::string bytesOf(const std::vector<Value> &values) {
  return {reinterpret_cast<const char *>(values.data()), values.size() * sizeof(Value)};
}

/// first, first + 1, ...
std::vector<int64_t> counting(size_t count, int64_t first = 0);

/// A Megatron pair with two sequences. The default type is i32.
void writeTokens(const std::string &prefix, const std::vector<int64_t> &tokens, uint8_t code = 4,
                 size_t width = 4);

struct RawTensor {
  std::string name;
  std::string type;
  std::vector<int64_t> shape;
  std::string bytes;
};

void writeRawSafetensors(const fs::path &path, const std::vector<RawTensor> &tensors);

/// The message of the error that `action` throws, or one that says there was none.
template <typename Error = InputError>
std::string errorOf(const std::function<void()> &action) {
  try {
    action();
  } catch (const Error &error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

/// How often this process has called operator new.
uint64_t allocationCount();
/// The most bytes that operator new was asked for since the last call.
size_t takeLargestAllocation();

} // namespace lfc::test
