#include "test/runtime/Fixtures.h"

#include <fmt/ranges.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <sstream>

namespace {
std::atomic<uint64_t> allocations;
std::atomic<size_t> largestAllocation;
} // namespace

void *operator new(size_t bytes) {
  ++allocations;
  for (size_t seen = largestAllocation; seen < bytes;)
    largestAllocation.compare_exchange_weak(seen, bytes);
  if (void *memory = std::malloc(bytes))
    return memory;
  throw std::bad_alloc();
}
void operator delete(void *memory) noexcept { std::free(memory); }
void operator delete(void *memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace lfc::test {

uint64_t allocationCount() { return allocations; }

size_t takeLargestAllocation() { return largestAllocation.exchange(0); }

FileSizeLimit::FileSizeLimit(uint64_t bytes) {
  getrlimit(RLIMIT_FSIZE, &usual);
  rlimit tight{bytes, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &tight);
}

TempFolder::TempFolder() {
  std::string pattern = fs::temp_directory_path() / "lfc-test-XXXXXX";
  if (!mkdtemp(pattern.data()))
    throw std::runtime_error("cannot make " + pattern);
  root = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(root, ignored);
}

void put(const fs::path &path, const std::string &contents) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << contents;
}

std::string get(const fs::path &path) {
  std::ifstream file(path, std::ios::binary);
  if (!file)
    throw std::runtime_error("cannot read " + path.string());
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

void flipLastByte(const fs::path &path) {
  std::string contents = get(path);
  contents.back() ^= 1;
  put(path, contents);
}

std::map<std::string, std::string> snapshot(const fs::path &folder) {
  std::map<std::string, std::string> files;
  for (const fs::directory_entry &entry : fs::recursive_directory_iterator(folder))
    files[entry.path()] = std::to_string(entry.last_write_time().time_since_epoch().count()) +
                          (entry.is_regular_file() ? get(entry.path()) : "");
  return files;
}

std::vector<int64_t> counting(size_t count, int64_t first) {
  std::vector<int64_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

void writeTokens(const std::string &prefix, const std::vector<int64_t> &tokens, uint8_t code,
                 size_t width) {
  std::string bin;
  for (int64_t token : tokens)
    bin += bytesOf<int64_t>({token}).substr(0, width);
  auto count = static_cast<int32_t>(tokens.size());
  int32_t first = count / 3;
  put(prefix + ".bin", bin);
  put(prefix + ".idx", std::string("MMIDIDX\0\0", 9) + bytesOf<uint64_t>({1}) +
                           bytesOf<uint8_t>({code}) + bytesOf<uint64_t>({2, 3}) +
                           bytesOf<int32_t>({first, count - first}) +
                           bytesOf<uint64_t>({0, first * width}) + bytesOf<int64_t>({0, 1, 2}));
}

void writeRawSafetensors(const fs::path &path, const std::vector<RawTensor> &tensors) {
  std::string header = R"({"__metadata__": {"format": "pt"})";
  std::string data;
  for (const RawTensor &tensor : tensors) {
    header += fmt::format(R"(, "{}": {{"dtype": "{}", "shape": {}, "data_offsets": [{}, {}]}})",
                          tensor.name, tensor.type, tensor.shape, data.size(),
                          data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  header += "}";
  put(path, bytesOf<uint64_t>({header.size()}) + header + data);
}

} // namespace lfc::test
