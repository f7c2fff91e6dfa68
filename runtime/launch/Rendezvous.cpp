// A job that was killed may have left notes under the same key. So each rank asks with a fresh
// token, trusts only an answer that repeats it, and then takes its question away.

#include "runtime/launch/FolderNote.h"
#include "runtime/support/Error.h"
#include "runtime/support/Units.h"

#include <map>
#include <thread>

namespace lfc::runtime {
namespace {

class Rendezvous {
public:
  Rendezvous(const Launcher &launcher, const std::filesystem::path &output)
      : launcher(launcher), output(output) {}

  /// The answer is the tokens, a line break, and the text.
  void answer(const std::string &text) const {
    FolderNote note(output, nameOf(0), "");
    std::map<int, std::string> awaited;
    for (int rank = 1; rank < launcher.size; ++rank)
      awaited[rank] = "";
    for (std::string tokens; !awaited.empty();) {
      pauseFor(awaited.begin()->first);
      size_t known = tokens.size();
      for (auto entry = awaited.begin(); entry != awaited.end();) {
        auto &[rank, token] = *entry;
        std::optional<std::string> question = FolderNote::read(output, nameOf(rank));
        if (question && question != token)
          tokens += token = *question;
        entry = !question && !token.empty() ? awaited.erase(entry) : std::next(entry);
      }
      if (tokens.size() > known)
        note.rewrite(fmt::format("{}\n{}", tokens, text));
    }
  }

  std::string ask() const {
    // Rank 0's note comes first and goes last, so it restores the folder's time.
    while (!FolderNote::read(output, nameOf(0)))
      pauseFor(0);
    std::string token = uniqueToken();
    FolderNote question(output, nameOf(launcher.rank), token);
    for (;; pauseFor(0)) {
      std::string found = FolderNote::read(output, nameOf(0)).value_or("");
      if (size_t end = found.find('\n'); found.find(token) < end)
        return found.substr(end + 1);
    }
  }

private:
  std::string nameOf(int rank) const { return fmt::format("{}{}", launcher.jobKey, rank); }

  void pauseFor(int rank) const {
    Clock::duration waited = Clock::now() - start;
    if (waited > std::chrono::seconds(limitSeconds))
      throw InputError("output: rank {} found no sign of rank {} in {} within {} s; give all ranks "
                       "the same artifact and one folder that they share, or raise "
                       "LFC_JOIN_SECONDS if they start far apart",
                       launcher.rank, rank, output.string(), limitSeconds);
    // Ever more slowly, to spare a file server that thousands of ranks ask.
    std::this_thread::sleep_for(std::min<Clock::duration>(
        std::chrono::milliseconds(10) + waited / 10, std::chrono::seconds(1)));
  }

  const Launcher &launcher;
  const std::filesystem::path &output;
  int limitSeconds = wholeVariable("LFC_JOIN_SECONDS").value_or(300);
  Clock::time_point start = Clock::now();
};

} // namespace

std::string shareThroughFolder(const Launcher &launcher, const std::filesystem::path &output,
                               const std::string &text) {
  Rendezvous rendezvous(launcher, output);
  if (launcher.rank != 0)
    return rendezvous.ask();
  rendezvous.answer(text);
  return text;
}

} // namespace lfc::runtime
