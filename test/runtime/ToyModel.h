// A model small enough to write out by hand: one logit for each token, whatever came before.
// Its artifact has no code. Its device plays the tasks in plain C++, and keeps a journal.
// Replicas shard the masters and the state, and each pipeline rank repeats the whole model.

#pragma once

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/device/Device.h"

#include <array>
#include <functional>
#include <set>

namespace lfc::test {

constexpr int64_t toyVocabulary = 256;
constexpr const char *toyParameter = "model.logits";

struct ToyShape {
  uint64_t seqLength = 4;
  uint64_t microBatchSize = 2;
  uint64_t globalBatchSize = 4;
  std::string config = R"({"model_type": "toy", "width": 1, "torch_dtype": "bfloat16"})";
  uint32_t pipelineRanks = 1; ///< or 2
  uint32_t replicas = 1;
  /// Whether the artifact wrongly counts its constant as scratch memory.
  bool readsScratch = false;
  /// Adds the routers' outputs, which are 3, 6 and 12 after a step and NaN after an evaluation, and
  /// `router.bias`, which has no optimizer state and counts the steps.
  bool hasRouter = false;
};

template <typename Table>
Table &append(std::vector<std::unique_ptr<Table>> &tables) {
  return *tables.emplace_back(std::make_unique<Table>());
}

schema::ArtifactT toyArtifact(const ToyShape &shape = {});
std::string packArtifact(const schema::ArtifactT &artifact);

struct ToyJournal {
  struct MicroBatch {
    std::vector<int32_t> tokens;
    std::vector<int32_t> targets;
    schema::RandomState random;
    float targetCount = 0;
    std::array<int32_t, 2> coordinates{};
  };

  static constexpr std::array<std::string_view, 9> scalarNames = {
      "target_count",   "learning_rate",    "beta1",           "beta2", "epsilon", "weight_decay",
      "clip_grad_norm", "bias_correction1", "bias_correction2"};
  struct Scalars {
    std::array<float, scalarNames.size()> values;

    float operator[](std::string_view name) const {
      return values.at(std::ranges::find(scalarNames, name) - scalarNames.begin());
    }
  };

  bool record = true;
  std::vector<MicroBatch> microBatches;
  std::vector<Scalars> updates;
  std::vector<schema::Action> actions;
  /// Whether a download of weights fails.
  bool losesWeights = false;
  /// Steps whose gradient is NaN.
  std::set<uint32_t> poisoned;
  /// Called with the step's number as its update ends.
  std::function<void(uint32_t)> afterUpdate;
};

std::unique_ptr<runtime::Device> openToyDevice(const schema::Artifact &artifact, runtime::Job &job,
                                               ToyJournal &journal);

} // namespace lfc::test
