#include "runtime/data/WatchedFile.h"

#include <unistd.h>

#include <mutex>
#include <set>

namespace lfc::runtime {
namespace {

struct Watched {
  /// The handler takes no lock: files are opened and closed only while none is read.
  std::mutex mutex;
  std::set<const WatchedFile *> files;
  struct sigaction previous{};
};

Watched &watched() {
  static Watched all;
  return all;
}

} // namespace

WatchedFile::WatchedFile(std::string name, const InputFile &file)
    : path(std::move(name)),
      message(fmt::format("{} changed during the run, which ends without saving what it has "
                          "learnt since its last checkpoint. Put the file back as it was, and the "
                          "same command resumes",
                          path)),
      bytes(file.size()), mapping(file), stamp(FileStamp::of(path.c_str())) {
  std::scoped_lock lock(watched().mutex);
  struct sigaction action{};
  action.sa_sigaction = onBusError;
  action.sa_flags = SA_SIGINFO;
  if (watched().files.empty())
    sigaction(SIGBUS, &action, &watched().previous);
  watched().files.insert(this);
}

WatchedFile::~WatchedFile() {
  std::scoped_lock lock(watched().mutex);
  watched().files.erase(this);
  if (watched().files.empty())
    sigaction(SIGBUS, &watched().previous, nullptr);
}

void WatchedFile::onBusError(int number, siginfo_t *fault, void * /*context*/) {
  auto address = reinterpret_cast<uintptr_t>(fault->si_addr);
  for (const WatchedFile *file : watched().files)
    if (address - reinterpret_cast<uintptr_t>(file->data()) < file->bytes) {
      using Text = std::string_view;
      for (Text text : {Text("\nlfc-run: error: "), Text(file->message), Text("\n")})
        std::ignore = write(STDERR_FILENO, text.data(), text.size());
      _exit(EXIT_FAILURE);
    }
  sigaction(number, &watched().previous, nullptr);
  raise(number);
}

// A file that was deleted, or replaced by rename, stays mapped as it was. And people touch their
// files so that a scratch disk's purge spares them.
void WatchedFile::checkUnchanged(const std::function<bool()> &isSame) const {
  FileStamp now = FileStamp::of(path.c_str());
  if (now.identity != stamp.identity || now == stamp)
    return;
  try {
    if (std::cmp_not_equal(now.bytes, bytes) || !isSame())
      throw changed();
  } catch (const InputError &) {
    throw changed();
  }
  stamp = now;
}

} // namespace lfc::runtime
