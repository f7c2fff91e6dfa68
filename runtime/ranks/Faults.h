// What lets a rank speak of a failure although its communication hangs. A process is one rank, so
// both lists are the process's.

#pragma once

#include <functional>
#include <memory>
#include <string>

namespace lfc::runtime {

/// While it lives, `findLinkFault` asks it, from another thread. A broken link does not end the
/// wait of the thread that uses it.
class LinkProbe {
public:
  /// `ask` returns what is wrong, or nothing, and never blocks.
  explicit LinkProbe(std::function<std::string()> ask);
  LinkProbe(LinkProbe &&) = delete;
  ~LinkProbe();

  const std::function<std::string()> ask;
};

/// Empty if all links are sound.
std::string findLinkFault();

/// Keeps what an error would destroy on its way up, if that may wait for other ranks: the error
/// would then never be printed. A process that ends at once never releases it.
void keepUntilReported(std::shared_ptr<void> remains);
/// In the order in which they came.
void releaseKept();

} // namespace lfc::runtime
