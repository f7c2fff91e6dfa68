#include "tools/lib/report/inspect/Facts.h"

#include "runtime/artifact/Mesh.h"
#include "runtime/artifact/Tables.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <set>

namespace lfc::inspect {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array updateNames = {"adamw", "muon", "frozen", "balance", "local"};

/// What the buckets of a group have in common.
struct Settings {
  std::string update, color;
  float lrScale = 1;
  std::optional<float> weightDecay;
  std::vector<std::string> summedOver;
  bool isPacked = false;

  bool operator==(const Settings &) const = default;
};

struct Group {
  Settings settings;
  std::set<uint32_t> buckets;
  std::vector<std::string> tensors;
  uint64_t parameters = 0;
};

Settings settingsOf(const schema::Artifact &artifact, const schema::Bucket &bucket) {
  Settings settings{updateNames.at(static_cast<size_t>(bucket.update())),
                    flatbuffers::GetString(bucket.color()), bucket.lr_scale()};
  if (bucket.update() == schema::UpdateKind::Frozen) {
    settings.weightDecay = 0;
    return settings;
  }
  settings.weightDecay = bucket.weight_decay();
  settings.isPacked = bucket.packed();
  for (uint32_t axis : *bucket.summed_axes())
    settings.summedOver.push_back(artifact.mesh()->Get(axis)->name()->str());
  return settings;
}

std::vector<Group> groupsOf(const schema::Artifact &artifact) {
  std::vector<Group> groups;
  for (const schema::Parameter *parameter : *artifact.model()->parameters()) {
    Settings settings = settingsOf(artifact, *artifact.buckets()->Get(parameter->bucket()));
    auto found = std::ranges::find(groups, settings, &Group::settings);
    Group &group = found != groups.end() ? *found : groups.emplace_back(Group{settings});
    group.buckets.insert(parameter->bucket());
    group.tensors.push_back(parameter->name()->str());
    group.parameters += schema::elementsOf(*parameter);
  }
  return groups;
}

bool usesMuon(const schema::Artifact &artifact) {
  return artifact.optimizer()->slice_functions()->size() > 0;
}

/// For each rank, the operations of plain Newton-Schulz steps on the slices that it owns.
std::vector<double> workByRank(const schema::Artifact &artifact) {
  std::vector<double> work(runtime::rankCount(artifact));
  for (const schema::SliceFunction *function : *artifact.optimizer()->slice_functions())
    for (const schema::Slices *slices : *function->slices()) {
      auto m = static_cast<double>(std::min(slices->rows(), slices->columns()));
      auto n = static_cast<double>(std::max(slices->rows(), slices->columns()));
      for (uint32_t owner : *function->owners())
        work[owner] += (4 * n + 2 * m) * m * m * slices->count() * artifact.optimizer()->ns_steps();
    }
  return work;
}

std::string counted(size_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

std::string describe(const Group &group) {
  const Settings &settings = group.settings;
  std::string text = settings.update;
  if (settings.isPacked)
    text += ", 8-bit state";
  if (!settings.color.empty())
    text += ", color " + settings.color;
  if (settings.lrScale != 1)
    text += fmt::format(", lr x {}", settings.lrScale);
  if (settings.weightDecay && settings.update != "frozen")
    text += fmt::format(", decay {}", *settings.weightDecay);
  if (!settings.summedOver.empty())
    text += fmt::format(", summed over {}", fmt::join(settings.summedOver, " x "));
  return fmt::format("{}: {} in {}, such as {}", text,
                     counted(group.tensors.size(), "tensor", "tensors"),
                     counted(group.buckets.size(), "bucket", "buckets"), group.tensors.front());
}

std::string describe(const schema::SliceFunction &function) {
  std::vector<std::string> shapes;
  for (const schema::Slices *slices : *function.slices())
    shapes.push_back(
        fmt::format("{} of {} x {}", slices->count(), slices->rows(), slices->columns()));
  std::set<uint32_t> owners(function.owners()->begin(), function.owners()->end());
  return fmt::format("{}, {}: {} on {}", function.title()->str(), fmt::join(shapes, " and "),
                     counted(function.parameters()->size(), "matrix", "matrices"),
                     counted(owners.size(), "owner", "owners"));
}

} // namespace

LabelledValues groupRows(const schema::Artifact &artifact) {
  LabelledValues rows;
  for (const Group &group : groupsOf(artifact))
    rows.emplace_back(rows.empty() ? "groups" : "", describe(group));
  if (!usesMuon(artifact))
    return rows;
  const char *label = "slices";
  for (const schema::SliceFunction *function : *artifact.optimizer()->slice_functions())
    rows.emplace_back(std::exchange(label, ""), describe(*function));
  std::vector<double> work = workByRank(artifact);
  if (double total = std::reduce(work.begin(), work.end()); total > 0)
    rows.emplace_back("Newton-Schulz",
                      fmt::format("{:.3g} FLOP; the busiest owner has {:.2f} times the mean", total,
                                  std::ranges::max(work) * work.size() / total));
  return rows;
}

Json groupsAsJson(const schema::Artifact &artifact) {
  Json groups = Json::array();
  for (const auto &[settings, buckets, tensors, parameters] : groupsOf(artifact))
    groups.push_back({{"name", settings.update},
                      {"state", settings.isPacked ? "8bit" : "f32"},
                      {"color", settings.color.empty() ? Json() : Json(settings.color)},
                      {"lr_scale", settings.lrScale},
                      {"weight_decay", settings.weightDecay ? Json(*settings.weightDecay) : Json()},
                      {"summed_over", settings.summedOver},
                      {"buckets", buckets.size()},
                      {"parameters", parameters},
                      {"tensors", tensors}});
  return groups;
}

Json muonAsJson(const schema::Artifact &artifact) {
  if (!usesMuon(artifact))
    return nullptr;
  Json functions = Json::array();
  for (const schema::SliceFunction *function : *artifact.optimizer()->slice_functions()) {
    Json slices = Json::array(), matrices = Json::array();
    for (const schema::Slices *each : *function->slices())
      slices.push_back(
          {{"count", each->count()}, {"rows", each->rows()}, {"columns", each->columns()}});
    for (uint32_t index = 0; index < function->parameters()->size(); ++index) {
      const auto *parameter =
          artifact.model()->parameters()->Get(function->parameters()->Get(index));
      matrices.push_back(
          {{"name", parameter->name()->str()}, {"owner", function->owners()->Get(index)}});
    }
    functions.push_back(
        {{"title", function->title()->str()}, {"slices", slices}, {"matrices", matrices}});
  }
  return {{"slice_functions", functions}, {"flops_by_rank", workByRank(artifact)}};
}

} // namespace lfc::inspect
