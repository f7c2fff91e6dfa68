#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lfc::runtime::gpu {

/// A target description, by its dotted keys: all that the runtime knows of a vendor. See
/// docs/porting.md. To read a key that is absent, or is no number, throws InputError.
class Binding {
public:
  using Settings = std::map<std::string, std::vector<std::string>, std::less<>>;

  Binding(std::string target, Settings settings)
      : target(std::move(target)), settings(std::move(settings)) {}
  explicit Binding(const schema::Target &record);

  /// Empty for a key that is absent.
  std::span<const std::string> list(std::string_view key) const;
  bool has(std::string_view key) const { return !list(key).empty(); }
  bool lists(std::string_view key, std::string_view value) const;
  const std::string &text(std::string_view key) const;
  int number(std::string_view key) const;

  /// The files in order, with `{sdk}` standing for each folder where the SDK may be.
  std::vector<std::string> inSdk(std::span<const std::string> patterns) const;
  std::vector<std::string> places(std::string_view key) const { return inSdk(list(key)); }
  /// How to mend a file that is in none of them.
  std::string adviceOnSdk() const;

  /// Sets those of the description's environment variables that the user has not.
  void setEnvironment(std::string_view section = "environment.") const;

  std::string target;

private:
  Settings settings;
};

/// `text` with each `{name}` replaced.
std::string substitute(std::string text, std::string_view name, std::string_view value);

} // namespace lfc::runtime::gpu
