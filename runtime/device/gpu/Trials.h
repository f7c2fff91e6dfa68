// A trial runs a replacement's very kernels beside the commands that they replace, and times both.

#pragma once

#include "runtime/device/gpu/base/GpuInfo.h"

#include <map>

namespace lfc::runtime::gpu {

/// A program's first replacement of some kind, which has the trial.
struct TrialSite {
  const schema::Task *task;
  uint32_t position;

  const schema::Replacement &operator*() const {
    return *task->commands()->Get(position)->replacement();
  }
  const schema::Replacement *operator->() const { return &**this; }
};

/// By kind.
std::map<uint32_t, TrialSite> trialSitesOf(const schema::Program &program);

/// The least seconds after which a kernel counts as hung.
int kernelTimeout();

inline constexpr const char *unfinishedFault = "its trial never finished";

struct Verdict {
  struct Choice {
    /// A clause on what went wrong; empty if it passed.
    std::string fault;
    double seconds = 0;
  };

  /// One line.
  std::string toJson() const;
  /// Nothing for any other text.
  static std::optional<Verdict> fromJson(std::string_view text);

  uint32_t kind = 0;
  /// For people.
  std::string name;
  double flops = 0;
  /// Of the commands; 0 where they were not timed.
  double seconds = 0;
  std::vector<Choice> choices;
  /// Whether it says something of the kernels, and not of a passing state such as free memory.
  bool isConclusive = false;
  /// If not 0, the trial goes on, and this verdict holds only if no other comes in so many seconds.
  double patience = 0;
};

/// Tries these kinds of the program's replacements in turn, in an arena of its own. Before each
/// thing that may fault or hang, it reports what would then be true. Throws RunError once the GPU
/// cannot go on.
void runTrials(const schema::Artifact &artifact, const schema::Program &program,
               const GpuInfo &info, const std::vector<uint32_t> &kinds,
               const std::function<void(const Verdict &)> &report);

} // namespace lfc::runtime::gpu
