#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <string>
#include <vector>

namespace lfc::runtime::host {

/// The time that each command of a program has taken.
class Profile {
public:
  Profile(const schema::Artifact &artifact, const schema::Program &program);

  void record(uint32_t task, size_t command, double seconds) {
    ++totals[task][command].calls;
    totals[task][command].seconds += seconds;
  }

  /// For each task that ran: its time by kind of command, by kernel or shape, and by location.
  std::string report() const;

private:
  struct Total {
    int64_t calls = 0;
    double seconds = 0;
  };

  const schema::Artifact &artifact;
  const schema::Program &program;
  std::vector<std::vector<Total>> totals;
};

} // namespace lfc::runtime::host
