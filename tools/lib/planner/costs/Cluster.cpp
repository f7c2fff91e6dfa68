#include "tools/lib/planner/costs/Cluster.h"

#include "runtime/device/host/Machine.h"
#include "runtime/profile/Measure.h"
#include "runtime/recipe/Scalars.h"
#include "runtime/recipe/Value.h"
#include "runtime/support/Error.h"
#include "runtime/support/File.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace lfc::costs {
namespace {

using Values = decltype(ClusterFile::values);

constexpr recipe::Range rates{[](double x) { return x >= 1e-9 && x <= 1e9; },
                              "a number from 1e-9 to 1e9"};
constexpr recipe::Range delays{[](double x) { return x >= 0 && x <= 1e9; },
                               "a number from 0 to 1e9"};

std::vector<std::string> clusterKeys() {
  std::vector<std::string> keys = {"target", "devices_per_host"};
  for (std::string_view name : arithmeticNames)
    keys.push_back(fmt::format("tflops.{}", name));
  for (const char *name : {"memory", "within_host", "between_hosts", "to_host"})
    keys.push_back(fmt::format("gigabytes_per_second.{}", name));
  for (const char *name : {"command", "within_host", "between_hosts"})
    keys.push_back(fmt::format("microseconds.{}", name));
  return keys;
}

void readMembers(recipe::Node &map, const std::string &prefix, ClusterFile &file) {
  static const std::vector<std::string> keys = clusterKeys();
  for (recipe::Node &member : map.children) {
    std::string key = prefix + member.key;
    recipe::Origin origin{fmt::format("{}:{}", file.path, member.line)};
    recipe::Value value(key, member, origin);
    bool isSection =
        std::ranges::any_of(keys, [&](const std::string &k) { return k.starts_with(key + '.'); });
    if (isSection && member.kind == recipe::Node::Kind::Map)
      readMembers(member, key + '.', file);
    else if (isSection)
      value.refuse("a map of keys; see docs/planning.md");
    else if (std::ranges::count(keys, key) == 0)
      throw InputError("{}: unknown key {}; a cluster's keys are {}", origin.place, key,
                       fmt::join(keys, ", "));
    else if (file.values.contains(key))
      throw InputError("{}: {} is set twice; keep one of the two", origin.place, key);
    else if (key == "target")
      file.target = value.text("a target's name");
    else if (key == "devices_per_host")
      file.values[key] = static_cast<double>(value.integer(1, 1 << 20));
    else
      file.values[key] = value.number(key.starts_with("microseconds") ? delays : rates);
  }
}

/// The shares of the peaks are those that cuBLASLt, cuDNN and a copy reach on an H200. Those of the
/// generated kernels and of the links are guesses. Returns the keys that the description lacks.
std::vector<std::string> assumeGpu(const Hardware &hardware, Values &values) {
  std::vector<std::string> lacking;
  auto rated = [&](const std::string &key) {
    auto found = hardware.settings.find(key);
    return found == hardware.settings.end() || found->second.empty()
               ? 0
               : recipe::parseNumber(found->second.front()).value_or(0);
  };
  auto assume = [&](const std::string &key, double share, double otherwise) {
    double peak = rated(key);
    if (values.emplace(key, share * (peak > 0 ? peak : otherwise)).second && peak <= 0)
      lacking.push_back(key);
    return values[key];
  };
  values.emplace("devices_per_host", 8);
  double f32 = assume("tflops.f32", 0.7, 10);
  values.emplace("tflops.bf16", rated("tflops.bf16") > 0 ? 0.7 * rated("tflops.bf16") : f32);
  double bf16 = values["tflops.bf16"];
  values.emplace("tflops.fp8", rated("tflops.fp8") > 0 ? 0.6 * rated("tflops.fp8") : bf16);
  values.emplace("tflops.fp8_blocks", 0.91 * values["tflops.fp8"]);
  values.emplace("tflops.grouped", 0.95 * bf16);
  values.emplace("tflops.grouped_fp8", 0.95 * values["tflops.fp8_blocks"]);
  values.emplace("tflops.attention", 0.58 * bf16);
  values.emplace("tflops.generated", 0.4 * f32);
  // Where the library for experts is dated, so are the instructions of our own kernels.
  auto dated = hardware.settings.find("experts.dated");
  double reach =
      dated != hardware.settings.end() && std::ranges::count(dated->second, "true") > 0 ? 0.4 : 1;
  values.emplace("tflops.own_matmul", reach * 0.8 * bf16);
  values.emplace("tflops.own_attention", reach * 0.75 * values["tflops.attention"]);
  assume("gigabytes_per_second.memory", 0.78, 1000);
  assume("gigabytes_per_second.within_host", 0.8, 32);
  assume("gigabytes_per_second.between_hosts", 0.8, 12.5);
  values.emplace("gigabytes_per_second.to_host", 25);
  return lacking;
}

/// For a whole host, like this one: two vector multiply-adds a cycle and core, at 3 GHz.
void assumeCpu(const Hardware &hardware, int64_t ranks, Values &values) {
  auto has = [&](const char *feature) { return std::ranges::count(hardware.features, feature); };
  double cores = runtime::host::threadCount(), lanes = has("avx512f") ? 16 : has("avx2") ? 8 : 4;
  values.emplace("devices_per_host", ranks);
  values.emplace("tflops.f32", 0.7 * cores * 3e-3 * 4 * lanes);
  double f32 = values["tflops.f32"];
  for (auto [name, share] : {std::pair{"bf16", 1.0},
                             {"fp8", 0.5},
                             {"fp8_blocks", 0.5},
                             {"grouped", 0.8},
                             {"grouped_fp8", 0.5},
                             {"attention", 0.5},
                             {"generated", 0.01},
                             {"own_matmul", 0.01},
                             {"own_attention", 0.01}})
    values.emplace(fmt::format("tflops.{}", name), share * f32);
  values.emplace("gigabytes_per_second.memory", std::min(15 * cores, 200.0));
  values.emplace("gigabytes_per_second.within_host", 2);
  values.emplace("gigabytes_per_second.between_hosts", 1);
  values.emplace("gigabytes_per_second.to_host", values["gigabytes_per_second.memory"] / 2);
}

} // namespace

Hardware Hardware::of(const schema::Target &target) {
  Hardware hardware{target.name()->str(), target.device() == schema::DeviceKind::Host};
  for (const flatbuffers::String *feature : *target.features())
    hardware.features.push_back(feature->str());
  for (const schema::Setting *setting : *target.settings())
    for (const flatbuffers::String *value : *setting->values())
      hardware.settings[setting->key()->str()].push_back(value->str());
  return hardware;
}

ClusterFile ClusterFile::load(std::filesystem::path path) {
  constexpr uint64_t mostBytes = 1 << 16;
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored))
    path /= runtime::ratesFileName;
  if (path.filename() == "profile.json" || path.filename() == "profile.txt")
    path.replace_filename(runtime::ratesFileName);
  if (InputFile(path).size() > mostBytes)
    throw InputError("{}: too large for a cluster's description, which is a short YAML file",
                     path.string());
  ClusterFile file{path.string()};
  recipe::Node root = recipe::parseYaml(readFile(path), file.path);
  if (root.kind != recipe::Node::Kind::Map)
    throw InputError("{}: not a cluster's description, which is YAML with lines such as "
                     "`devices_per_host: 8`",
                     file.path);
  readMembers(root, "", file);
  return file;
}

std::string ClusterFile::toYaml() const {
  std::string yaml = target.empty() ? "" : "target: " + recipe::quote(target) + '\n', section;
  for (const std::string &key : clusterKeys()) {
    auto found = values.find(key);
    if (found == values.end())
      continue;
    if (size_t dot = key.find('.'); dot != std::string::npos) {
      if (section != key.substr(0, dot))
        yaml += (section = key.substr(0, dot)) + ":\n";
      yaml += fmt::format("  {}: {:.4g}\n", key.substr(dot + 1), found->second);
    } else {
      yaml += fmt::format("{}: {:.0f}\n", key, found->second);
    }
  }
  return yaml;
}

Cluster::Cluster(const Hardware &hardware, const ClusterFile &file, int64_t ranks)
    : overlaps(!hardware.isCpu), resolved(file) {
  if (!file.target.empty() && file.target != hardware.name)
    throw InputError("{} has the rates of {}, but the target is {}; profile on that, or remove the "
                     "file's `target` line to use them all the same",
                     file.path, file.target, hardware.name);
  Values &values = resolved.values;
  std::string rest = "are guessed from this machine's cores";
  if (hardware.isCpu) {
    assumeCpu(hardware, ranks, values);
  } else {
    rest = fmt::format("are fixed shares of the peaks of {}", hardware.name);
    if (std::vector<std::string> lacking = assumeGpu(hardware, values); !lacking.empty())
      rest +=
          fmt::format(", or guesses where its description has none: {}", fmt::join(lacking, ", "));
  }
  source = file.path.empty() ? fmt::format("No profile calibrates it: rates {}.", rest)
                             : fmt::format("Rates come from {}; any others {}.", file.path, rest);
  values.emplace("microseconds.command", defaultCommandSeconds * 1e6);
  values.emplace("microseconds.within_host", 5);
  values.emplace("microseconds.between_hosts", 15);

  devicesPerHost = static_cast<int64_t>(values["devices_per_host"]);
  double share = hardware.isCpu ? 1 / static_cast<double>(std::min(ranks, devicesPerHost)) : 1;
  for (size_t kind = 0; kind < flops.size(); ++kind)
    flops[kind] = share * 1e12 * values[fmt::format("tflops.{}", arithmeticNames[kind])];
  memoryRate = share * 1e9 * values["gigabytes_per_second.memory"];
  commandSeconds = 1e-6 * values["microseconds.command"];
  auto link = [&](const std::string &name) {
    return Link{1e9 * values["gigabytes_per_second." + name],
                1e-6 * values["microseconds." + name]};
  };
  withinHost = link("within_host");
  betweenHosts = link("between_hosts");
  toHost = {share * 1e9 * values["gigabytes_per_second.to_host"], withinHost.latency};
}

double Cluster::secondsFor(const Work &work) const {
  return commandSeconds +
         work.secondsAt(work.arithmetic ? rateOf(*work.arithmetic) : 0, memoryRate);
}

} // namespace lfc::costs
