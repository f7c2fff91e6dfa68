#include "tools/lib/conformance/Manifest.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"

#include <nlohmann/json.hpp>

#include <algorithm>

namespace lfc::conformance {
namespace {

constexpr const char *manifestFile = "suite.json";
constexpr const char *stageAgain = "stage it again with `lfc targets --check TARGET --stage DIR`";
constexpr int manifestVersion = 1;
/// In the enum's order.
constexpr std::array<std::string_view, 5> procedureNames = {"train", "train twice", "reproduce",
                                                            "descend", "serve"};

json toJson(const StagedCheck &check) {
  json expected = json::object();
  for (const auto &[name, wanted] : check.expected)
    expected[name] = {{"values", wanted.values}, {"tolerance", wanted.tolerance}};
  return {{"name", check.name},
          {"covers", check.covers},
          {"status", check.status},
          {"detail", check.detail},
          {"fallback", check.fallback},
          {"calls_libraries", check.callsLibraries},
          {"ranks", check.ranks},
          {"procedure", procedureNames.at(static_cast<size_t>(check.procedure))},
          {"expected", expected}};
}

/// Throws InputError with a clause on what is wrong.
StagedCheck checkFrom(const json &entry, bool isOnlyCompiled) {
  StagedCheck check{entry.at("name"),   entry.at("covers"),   entry.at("status"),
                    entry.at("detail"), entry.at("fallback"), entry.at("calls_libraries")};
  if (check.name.empty() ||
      check.name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") != std::string::npos)
    throw InputError("a check is named `{}`", check.name);
  if (!check.status.empty() && check.status != "unsupported" && check.status != "failed")
    throw InputError("{} has the status `{}`", check.name, check.status);
  const json &ranks = entry.at("ranks");
  if (!ranks.is_number_unsigned() || ranks < 1 || ranks > 1024)
    throw InputError("{} has no count of ranks", check.name);
  check.ranks = ranks;
  auto procedure = std::ranges::find(procedureNames, entry.at("procedure").get<std::string>());
  if (procedure == procedureNames.end())
    throw InputError("{} has an unknown procedure", check.name);
  check.procedure = static_cast<Procedure>(procedure - procedureNames.begin());
  for (const auto &item : entry.at("expected").items()) {
    Expected wanted{item.value().at("values"), item.value().at("tolerance")};
    if (!(wanted.tolerance > 0 && wanted.tolerance < 1))
      throw InputError("{} has a tolerance of {}", check.name, wanted.tolerance);
    check.expected[item.key()] = wanted;
  }
  if (check.status.empty() && !isOnlyCompiled && check.expected.empty())
    throw InputError("{} expects nothing", check.name);
  return check;
}

} // namespace

Manifest Manifest::read(const fs::path &folder) {
  fs::path file = folder / manifestFile;
  if (!isFile(file))
    throw InputError("{} holds no {}; the folder must come from `lfc targets --check TARGET "
                     "--stage DIR`",
                     folder.string(), manifestFile);
  const json all = readJsonObject(file);
  auto unusable = [&](const std::exception &error) {
    return InputError("{} cannot be used: {}; {}", file.string(), error.what(), stageAgain);
  };
  try {
    if (all.at("format_version") != manifestVersion)
      throw InputError("its version is {}, and this lfc-run reads version {}",
                       dumpJson(all.at("format_version")), manifestVersion);
    Manifest manifest{all.at("target"), all.at("emulated"), all.at("only_compiled"),
                      all.at("description")};
    for (const json &entry : all.at("checks"))
      manifest.checks.push_back(checkFrom(entry, manifest.isOnlyCompiled));
    if (manifest.checks.empty())
      throw InputError("it has no checks");
    return manifest;
  } catch (const json::exception &error) {
    throw unusable(error);
  } catch (const InputError &error) {
    throw unusable(error);
  }
}

void Manifest::write(const fs::path &folder) const {
  json all = {
      {"format_version", manifestVersion}, {"target", target},           {"emulated", isEmulated},
      {"only_compiled", isOnlyCompiled},   {"description", description}, {"checks", json::array()}};
  for (const StagedCheck &check : checks)
    all["checks"].push_back(toJson(check));
  writeFile(folder / manifestFile, all.dump(-1, ' ', false, json::error_handler_t::replace) + "\n");
}

} // namespace lfc::conformance
