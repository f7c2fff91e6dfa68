#include "runtime/support/File.h"

#include "runtime/support/Error.h"
#include "runtime/support/Pulse.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <thread>

namespace lfc {
namespace {

static_assert(std::endian::native == std::endian::little,
              "every file format here is little-endian, and is read and written in place");

[[noreturn]] void failToRead(const fs::path &path, const char *reason) {
  throw InputError("cannot read {}: {}", path.string(), reason);
}

[[noreturn]] void failToWrite(const fs::path &path) {
  const char *reason = std::strerror(errno);
  throw RunError("cannot write {}: {}", path.string(), reason);
}

/// Paces the attempts at one read. A network file system's errors often pass.
class Retries {
public:
  /// After a failure: pauses and returns true, or else keeps `errno` as it is.
  bool mayHelp() {
    if (errno == EINTR)
      return true;
    bool passes = errno == EIO || errno == ESTALE || errno == ETIMEDOUT || errno == EAGAIN;
    if (!passes || pause > std::chrono::seconds(2))
      return false;
    std::this_thread::sleep_for(std::exchange(pause, 4 * pause));
    return true;
  }

private:
  std::chrono::milliseconds pause{25};
};

// Without O_NONBLOCK, opening a named pipe would hang.
Descriptor openToRead(const fs::path &path) {
  Retries retries;
  int number = 0;
  while ((number = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0 &&
         retries.mayHelp()) {
  }
  return Descriptor(number);
}

} // namespace

Descriptor::Descriptor(Descriptor &&other) noexcept : number(std::exchange(other.number, -1)) {}

Descriptor &Descriptor::operator=(Descriptor &&other) noexcept {
  std::swap(number, other.number);
  return *this;
}

Descriptor::~Descriptor() {
  if (number >= 0)
    close(number);
}

InputFile::InputFile(fs::path filePath) : path(std::move(filePath)), descriptor(openToRead(path)) {
  struct stat status{};
  if (!descriptor || fstat(descriptor.get(), &status) != 0)
    failToRead(path, std::strerror(errno));
  if (!S_ISREG(status.st_mode))
    failToRead(path, "it is not a regular file");
  bytes = status.st_size;
}

void InputFile::read(uint64_t offset, std::span<std::byte> buffer) const {
  Retries retries;
  Descriptor reopened; // as a handle may have gone stale
  while (!buffer.empty()) {
    ssize_t count = pread((reopened ? reopened : descriptor).get(), buffer.data(), buffer.size(),
                          static_cast<off_t>(offset));
    if (count < 0 && retries.mayHelp()) {
      reopened = openToRead(path);
      continue;
    }
    if (count <= 0)
      failToRead(path, count == 0 ? "it is truncated" : std::strerror(errno));
    offset += count;
    buffer = buffer.subspan(count);
    pulse::advance();
  }
}

MappedFile::MappedFile(const InputFile &file) : bytes(file.size()) {
  if (bytes == 0)
    return;
  address = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file.descriptor.get(), 0);
  if (address == MAP_FAILED)
    failToRead(file.path, std::strerror(errno));
  madvise(address, bytes, MADV_RANDOM);
}

MappedFile::~MappedFile() {
  if (address)
    munmap(address, bytes);
}

OutputFile::OutputFile(fs::path filePath)
    : path(std::move(filePath)),
      descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (!descriptor)
    failToWrite(path);
}

void OutputFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    ssize_t count = ::write(descriptor.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR)
      continue;
    if (count < 0)
      failToWrite(path);
    bytes = bytes.subspan(count);
    pulse::advance();
  }
}

void OutputFile::truncate(uint64_t bytes) {
  if (ftruncate(descriptor.get(), static_cast<off_t>(bytes)) != 0)
    failToWrite(path);
}

void OutputFile::sync() {
  if (fsync(descriptor.get()) != 0)
    failToWrite(path);
}

FileStamp FileStamp::of(const char *path) {
  struct stat status{};
  if (stat(path, &status) != 0)
    return {};
  return {{status.st_dev, status.st_ino},
          status.st_size,
          {status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec,
           status.st_ctim.tv_nsec}};
}

std::string readFile(const fs::path &path) {
  InputFile file(path);
  std::string contents(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

void writeFile(const fs::path &path, std::string_view contents) {
  OutputFile file(path);
  file.truncate(0);
  file.write(contents);
  file.sync();
}

void createFolder(const fs::path &path) {
  if (mkdir(path.c_str(), 0777) != 0)
    failToWrite(path);
}

void syncFolder(const fs::path &path) {
  Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems cannot sync a folder, and say EINVAL.
  if (!folder || (fsync(folder.get()) != 0 && errno != EINVAL))
    failToWrite(path);
}

bool isFile(const fs::path &path) {
  std::error_code error;
  return fs::is_regular_file(path, error);
}

} // namespace lfc
