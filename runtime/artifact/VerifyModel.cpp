// The named tensors, and how the ranks store them.

#include "runtime/artifact/Checker.h"
#include "runtime/artifact/Tables.h"
#include "runtime/options/Mxfp4.h"
#include "runtime/options/Nf4.h"
#include "runtime/options/PackedState.h"
#include "runtime/support/Json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <set>

namespace lfc::runtime::verify {
namespace {

using namespace schema;

void verifyBucket(const Checker &check, const Bucket &bucket) {
  check.require(bucket.pipeline_ranks()->size() > 0, "no pipeline rank stores a bucket");
  check.verifyPipelineRanks("a bucket", *bucket.pipeline_ranks());
  uint64_t shards = check.verifyAxes("a bucket", *bucket.shard_axes());
  check.require(bucket.update() <= UpdateKind::MAX, "a bucket's kind of update is unknown");
  check.verifyAxes("a bucket", *bucket.summed_axes());
  uint64_t bytes = multiply(bucket.shard_elements(), sizeof(float));
  check.require(bytes > 0 && multiply(bytes, shards) <= maxArenaBytes,
                "a bucket has {} shards of {} elements", shards, bucket.shard_elements());
  bool isCoded = hasFourBits(bucket);
  check.require(bucket.format() <= Format::MAX &&
                    (bucket.is_base()
                         ? bucket.state()->size() == 0
                         : bucket.format() == Format::F32 || (bucket.packed() && !isCoded)),
                "a bucket's format does not suit its use");
  auto isField = [&](const OptimizerState *state) {
    return packedFieldFor(state->name()->string_view()) &&
           state->offset() == bucket.state()->Get(0)->offset();
  };
  check.require(!bucket.packed() ||
                    (bucket.state()->size() > 0 &&
                     std::all_of(bucket.state()->begin(), bucket.state()->end(), isField)),
                "a packed bucket needs states that are known fields of the same words");
  uint64_t run = bucket.scale_run();
  uint64_t block = bucket.format() == Format::MXFP4 ? mxfp4BlockElements : nf4BlockElements;
  check.require(!isCoded || (run > 0 && run % 8 == 0 && block % run == 0 &&
                             bucket.shard_elements() % run == 0),
                "an NF4 bucket has a scale for each {} elements", run);
  uint64_t perWord = isCoded ? 8 : bucket.format() == Format::BF16 ? 2 : 1;
  for (uint32_t rank : *bucket.pipeline_ranks()) {
    const Program &program = *check.artifact.programs()->Get(rank);
    check.verifyInMemory(program, "a bucket", bucket.master(), bytes / perWord, sizeof(float));
    if (isCoded)
      check.verifyInMemory(program, "a bucket's scales", bucket.scales(), bytes / run,
                           sizeof(float));
    for (const OptimizerState *state : *bucket.state())
      check.verifyInMemory(program, state->name()->string_view(), state->offset(), bytes,
                           sizeof(float));
  }
}

/// Returns the local size of the dimension, which has `size` in all, and `parts` ranks to share it.
uint64_t verifyCut(const Checker &check, std::string_view tensor, const Cut &cut, uint64_t size,
                   uint64_t parts) {
  check.require(cut.runs()->size() == cut.blocks()->size(), "a cut of {} has {} runs but {} blocks",
                tensor, cut.runs()->size(), cut.blocks()->size());
  uint64_t named = 0, local = 0;
  for (uint32_t index = 0; index < cut.runs()->size(); ++index) {
    int64_t run = cut.runs()->Get(index), block = cut.blocks()->Get(index);
    uint64_t covered = multiply(block, parts);
    check.require(run > 0 && block > 0 && covered >= static_cast<uint64_t>(run) &&
                      covered <= maxArenaBytes,
                  "a run of {} in {} is not cut into {} blocks of {}", run, tensor, parts, block);
    named = add(named, run);
    local = add(local, block);
  }
  check.require(named == size, "the runs of {} add up to {}, not to its dimension of {}", tensor,
                named, size);
  return local;
}

/// Returns the number of elements in its local tensor.
uint64_t verifyParameter(const Checker &check, const Parameter &parameter, const Bucket &bucket) {
  std::string_view tensor = parameter.name()->string_view();
  uint64_t bytes = sizeof(float);
  for (int64_t size : *parameter.shape()) {
    check.require(size > 0, "{} has a dimension of {}", tensor, size);
    bytes = multiply(bytes, size);
  }
  check.require(bytes <= maxArenaBytes, "{} takes {} bytes", tensor, bytes);

  // An axis that served twice would leave some elements on no rank.
  std::vector<uint32_t> axes;
  uint64_t shards = check.verifyAxes(tensor, *bucket.shard_axes(), axes);
  uint64_t homes = check.verifyAxes(tensor, *parameter.home_axes(), axes);
  check.require(parameter.home() < homes, "{} has home {} of {}", tensor, parameter.home(), homes);
  std::vector<uint64_t> local(parameter.shape()->begin(), parameter.shape()->end());
  std::set<uint32_t> dimensions;
  for (const Cut *cut : *parameter.cuts()) {
    uint32_t dimension = cut->dimension();
    check.requireIndex(fmt::format("{} is cut in dimension", tensor), dimension, local.size());
    check.require(dimensions.insert(dimension).second, "{} is cut twice in dimension {}", tensor,
                  dimension);
    local[dimension] = verifyCut(check, tensor, *cut, local[dimension],
                                 check.verifyAxes(tensor, *cut->axes(), axes));
  }

  uint64_t elements = 1;
  for (uint64_t size : local)
    elements = multiply(elements, size);
  check.require(!hasFourBits(bucket) || (parameter.offset() % bucket.scale_run() == 0 &&
                                         elements % bucket.scale_run() == 0),
                "{} shares an NF4 scale with its neighbour", tensor);
  check.require(add(parameter.offset(), elements) <= shards * bucket.shard_elements(),
                "{} takes {} elements from {} on, outside its bucket of {}", tensor, elements,
                parameter.offset(), shards * bucket.shard_elements());
  return elements;
}

bool shareRanks(const Parameter &a, const Parameter &b) {
  const AxisList *first = a.home_axes(), *second = b.home_axes();
  return a.home() == b.home() ||
         !std::equal(first->begin(), first->end(), second->begin(), second->end());
}

using Place = std::pair<uint32_t, uint64_t>; // a bucket, and an offset in it
/// A local tensor, and where it ends.
using Tenant = std::pair<const Parameter *, Place>;

/// `tenants` are keyed by where they begin.
void verifyApart(const Checker &check, const std::multimap<Place, Tenant> &tenants) {
  std::vector<Tenant> open;
  for (const auto &[begin, tenant] : tenants) {
    std::erase_if(open, [&](const Tenant &earlier) { return earlier.second <= begin; });
    for (const Tenant &earlier : open)
      check.require(!shareRanks(*earlier.first, *tenant.first),
                    "two tensors overlap at element {} of bucket {}", begin.second, begin.first);
    open.push_back(tenant);
  }
}

void verifySliceFunction(const Checker &check, const SliceFunction &function) {
  auto allBelow = [](const AxisList &numbers, uint64_t limit) {
    return std::all_of(numbers.begin(), numbers.end(), [&](uint32_t each) { return each < limit; });
  };
  check.require(function.owners()->size() == function.parameters()->size() &&
                    allBelow(*function.owners(), rankCount(check.artifact)) &&
                    allBelow(*function.parameters(), check.artifact.model()->parameters()->size()),
                "a slice function needs parameters of the model, and a rank for each");
}

void verifyFiles(const Checker &check, const Model &model, std::multimap<Place, Tenant> &tenants) {
  const auto &buckets = *check.artifact.buckets();
  for (const flatbuffers::String *text :
       {model.config(), model.saved_config(), model.equivalent_values()})
    check.require(!text ||
                      parseJson(text->string_view(), "the config in " + check.name).is_object(),
                  "its config is not a JSON object");
  check.require(model.vocabulary() > 0 && model.vocabulary() <= maxCount,
                "its vocabulary has {} tokens", model.vocabulary());
  std::set<std::string> names;
  auto verifyName = [&](const std::string &name) {
    check.require(names.insert(name).second, "two tensors are named {}", name);
  };
  for (const Parameter *parameter : *model.parameters()) {
    std::string tensor = parameter->name()->str();
    uint32_t index = parameter->bucket();
    check.requireIndex(tensor + " is in bucket", index, buckets.size());
    check.require(&model == check.artifact.model() || buckets[index]->is_base(),
                  "{} of a frozen model is no base", tensor);
    uint64_t elements = verifyParameter(check, *parameter, *buckets[index]);
    tenants.emplace(Place{index, parameter->offset()},
                    Tenant{parameter, {index, parameter->offset() + elements}});
    verifyName(tensor);
    for (const OptimizerState *state : *buckets[index]->state())
      verifyName(tensor + "." + state->name()->str());
  }
}

} // namespace

void verifyModel(const Checker &check) {
  for (const Bucket *bucket : *check.artifact.buckets())
    verifyBucket(check, *bucket);
  for (const SliceFunction *function : *check.artifact.optimizer()->slice_functions())
    verifySliceFunction(check, *function);
  if (const Vision *vision = check.artifact.vision()) {
    constexpr uint32_t mostAxes = 8;
    uint32_t axes = vision->row_steps()->size();
    check.require(axes > 0 && axes <= mostAxes && axes == vision->column_steps()->size(),
                  "its images' positions have {} steps for a row and {} for a column", axes,
                  vision->column_steps()->size());
  }

  std::multimap<Place, Tenant> tenants;
  for (const Model *model :
       {check.artifact.model(), check.artifact.teacher(), check.artifact.reference()})
    if (model)
      verifyFiles(check, *model, tenants);
  verifyApart(check, tenants);
}

} // namespace lfc::runtime::verify
