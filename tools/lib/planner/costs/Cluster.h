// The rates that a step's time is predicted from. docs/planning.md explains the keys.

#pragma once

#include "runtime/profile/Work.h"

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace lfc::costs {

using runtime::Arithmetic, runtime::arithmeticNames, runtime::Work, runtime::workOf;

/// What is known of a target without measuring it.
struct Hardware {
  static Hardware of(const schema::Target &target);

  std::string name;
  /// Also for an emulated GPU.
  bool isCpu = false;
  /// A CPU's instruction sets.
  std::vector<std::string> features;
  /// A GPU's description.
  std::map<std::string, std::vector<std::string>, std::less<>> settings;
};

/// What a user has written, or a profile has measured.
struct ClusterFile {
  /// A YAML file, or the folder of a profile. Throws InputError.
  static ClusterFile load(std::filesystem::path path);
  std::string toYaml() const;

  /// Empty where there is no file.
  std::string path;
  /// The only target that it holds for, if any.
  std::string target;
  /// By dotted keys.
  std::map<std::string, double, std::less<>> values;
};

/// Bytes a second in one direction, and the time of the shortest message.
struct Link {
  double rate = 0, latency = 0;
};

/// What a command costs besides its work, unless a file says otherwise.
inline constexpr double defaultCommandSeconds = 2e-6;

/// All rates are one rank's.
struct Cluster {
  /// Throws InputError if the file is another target's.
  Cluster(const Hardware &hardware, const ClusterFile &file, int64_t ranks);

  double rateOf(Arithmetic kind) const { return flops[static_cast<size_t>(kind)]; }
  double secondsFor(const Work &work) const;

  int64_t devicesPerHost = 1;
  std::array<double, arithmeticNames.size()> flops = {};
  double memoryRate = 0, commandSeconds = 0;
  Link withinHost, betweenHosts, toHost;
  /// Whether messages and copies go on beside the arithmetic.
  bool overlaps = false;
  /// A sentence on where the rates come from.
  std::string source;
  /// Each key that is in force, in a file's units.
  ClusterFile resolved;
};

} // namespace lfc::costs
