// Ways for all ranks to come to the same result. All call these together, and share their errors.

#pragma once

#include "runtime/ranks/Job.h"

#include <cstdint>
#include <exception>
#include <numeric>

namespace lfc::runtime {

/// Runs `work` on rank 0 alone.
inline void onFirstRank(Job &job, const std::function<void()> &work) {
  together(job, [&] {
    if (job.rank() == 0)
      work();
  });
}

/// What `question` returns on rank 0. The others do not run it: thousands of ranks that examine one
/// file would load the file system, and might not find the same.
inline std::string askFirstRank(Job &job, const std::function<std::string()> &question) {
  std::string answer;
  onFirstRank(job, [&] { answer = question(); });
  return broadcast(job, std::move(answer));
}

inline bool holdsOnFirstRank(Job &job, const std::function<bool()> &condition) {
  return !askFirstRank(job, [&] { return condition() ? "yes" : ""; }).empty();
}

/// `list` returns a vector of plain values.
template <typename List>
auto listOnFirstRank(Job &job, const List &list) {
  using Value = typename decltype(list())::value_type;
  std::string bytes = askFirstRank(job, [&] {
    std::vector<Value> own = list();
    return std::string(reinterpret_cast<const char *>(own.data()), own.size() * sizeof(Value));
  });
  std::vector<Value> values(bytes.size() / sizeof(Value));
  bytes.copy(reinterpret_cast<char *>(values.data()), bytes.size());
  return values;
}

template <typename Value>
Value sumOver(Job &job, const Value &own) {
  std::vector<Value> terms = gatherValues(job, own);
  return std::reduce(terms.begin(), terms.end());
}

/// Keeps a rank's first error until a point at which all ranks can learn of it.
class HeldFailure {
public:
  /// For this rank alone. Does nothing after a failure.
  template <typename Work>
  void attempt(const Work &work) {
    try {
      if (!error)
        work();
    } catch (const std::exception &) {
      error = std::current_exception();
    }
  }

  bool hasFailed() const { return error != nullptr; }

  /// Throws on all ranks if any has failed.
  void share(Job &job) const {
    together(job, [&] {
      if (error)
        std::rethrow_exception(error);
    });
  }

private:
  std::exception_ptr error;
};

} // namespace lfc::runtime
