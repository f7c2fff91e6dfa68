// Files are read as input and written as output: a failure to read throws InputError, and a failure
// to write RunError. Both name the file and the system's reason. A read whose error may pass is
// tried five times.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace lfc {
namespace fs = std::filesystem;

/// Owns a POSIX file descriptor, or -1.
class Descriptor {
public:
  explicit Descriptor(int number = -1) : number(number) {}
  Descriptor(Descriptor &&other) noexcept;
  Descriptor &operator=(Descriptor &&other) noexcept;
  ~Descriptor();

  int get() const { return number; }
  explicit operator bool() const { return number >= 0; }
  void leaveOpen() { number = -1; }

private:
  int number;
};

/// A regular file, open for reading.
class InputFile {
public:
  explicit InputFile(fs::path path);

  uint64_t size() const { return bytes; }
  /// Fills all of `buffer`, or throws.
  void read(uint64_t offset, std::span<std::byte> buffer) const;

private:
  friend class MappedFile;

  fs::path path;
  Descriptor descriptor;
  uint64_t bytes = 0;
};

/// A read-only mapping of a whole file, for reads at scattered places.
class MappedFile {
public:
  explicit MappedFile(const InputFile &file);
  MappedFile(MappedFile &&) = delete;
  ~MappedFile();

  const std::byte *data() const { return static_cast<const std::byte *>(address); }

private:
  void *address = nullptr;
  uint64_t bytes;
};

/// Appends to a file without buffering, and creates it if need be.
class OutputFile {
public:
  explicit OutputFile(fs::path path);

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void truncate(uint64_t bytes);
  /// Returns once the contents are on disk.
  void sync();

private:
  fs::path path;
  Descriptor descriptor;
};

/// Tells of a change to a file without reading it, even of one that was undone.
struct FileStamp {
  /// All zero where the path cannot be examined.
  static FileStamp of(const char *path);
  bool operator==(const FileStamp &) const = default;

  std::array<uint64_t, 2> identity{};
  int64_t bytes = 0;
  std::array<int64_t, 4> times{};
};

std::string readFile(const fs::path &path);
/// Replaces the file's contents, and syncs them.
void writeFile(const fs::path &path, std::string_view contents);
void createFolder(const fs::path &path);
/// Puts a folder's new and renamed entries on disk.
void syncFolder(const fs::path &path);
/// False also where the path cannot be examined.
bool isFile(const fs::path &path);

} // namespace lfc
