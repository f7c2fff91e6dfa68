#pragma once

#include "runtime/support/Error.h"
#include "runtime/support/File.h"

#include <csignal>
#include <functional>

namespace lfc::runtime {

/// A mapped file that another program may write to while a run reads it. To read a part that was
/// cut off ends the process, with a message and status 1.
class WatchedFile {
public:
  explicit WatchedFile(const std::string &path) : WatchedFile(path, InputFile(path)) {}
  ~WatchedFile();

  const std::byte *data() const { return mapping.data(); }
  uint64_t size() const { return bytes; }

  /// Throws RunError if what is mapped has changed. `isSame` reads the file through, and is asked
  /// only if it was touched; otherwise this allocates nothing.
  void checkUnchanged(const std::function<bool()> &isSame) const;
  RunError changed() const { return RunError("{}", message); }

private:
  WatchedFile(std::string path, const InputFile &file);
  static void onBusError(int number, siginfo_t *fault, void *context);

  std::string path, message;
  uint64_t bytes;
  MappedFile mapping;
  mutable FileStamp stamp;
};

} // namespace lfc::runtime
