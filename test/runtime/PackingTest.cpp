#include "runtime/step/Packing.h"

#include "test/runtime/ToyModel.h"

#include <gtest/gtest.h>

#include <random>

namespace lfc::test {
namespace {

/// Sequences that have only a length.
struct Lengths final : runtime::SequenceSource {
  uint64_t sequenceCount() const override { return lengths.size(); }
  void read(uint64_t number, runtime::Sequence &sequence) const override {
    sequence.append(0, lengths[number]);
  }
  runtime::SequenceSize sizeOf(uint64_t number) const override {
    return runtime::SequenceSize::ofSample(lengths[number], 1);
  }
  const std::string &fingerprint() const override { return name; }

  std::vector<uint64_t> lengths;
  std::string name;
};

TEST(Packing, PlacesEachSequenceOnceWhereThereIsRoom) {
  std::minstd_rand random(1); // NOLINT(bugprone-random-generator-seed)
  auto upTo = [&](uint64_t most) { return 1 + random() % most; };
  for (int trial = 0; trial < 500; ++trial) {
    uint64_t length = 64, sequences = upTo(3), count = upTo(6);
    auto replicas = static_cast<uint32_t>(upTo(2));
    schema::ArtifactT own = toyArtifact({.seqLength = length,
                                         .microBatchSize = sequences,
                                         .globalBatchSize = sequences * replicas * count,
                                         .replicas = replicas});
    own.objective = schema::Objective::Sft;
    *own.batching = {.slots = sequences + upTo(8) - 1,
                     .fill_tokens = sequences * length,
                     .least_micro_batches = upTo(3),
                     .skipped_share = 1};
    std::string bytes = packArtifact(own);
    const schema::Artifact &artifact = *schema::GetArtifact(bytes.data());

    auto set = std::make_shared<Lengths>();
    set->lengths.resize(upTo(own.global_batch_size));
    uint64_t longest = upTo(length), total = 0;
    for (uint64_t &each : set->lengths)
      total += each = upTo(longest);
    runtime::Dataset data({{set, 0, set->sequenceCount()}}, runtime::sequenceFormatOf(artifact),
                          false, 0);
    runtime::Packing packing(artifact);
    packing.plan({&data, 0, set->sequenceCount()});

    std::vector<int> seen(set->sequenceCount());
    uint64_t running = 0;
    for (uint64_t microBatch = 0; microBatch < count; ++microBatch) {
      running += packing.runs(microBatch) ? 1 : 0;
      for (uint64_t replica = 0; replica < replicas && packing.runs(microBatch); ++replica) {
        uint64_t tokens = 0;
        for (uint32_t sequence : packing.sequencesOf(microBatch, replica)) {
          ++seen.at(sequence);
          tokens += set->lengths[sequence];
        }
        ASSERT_LE(tokens, sequences * length);
        ASSERT_LE(packing.sequencesOf(microBatch, replica).size(), own.batching->slots);
      }
    }
    ASSERT_EQ(seen, std::vector(seen.size(), 1));
    ASSERT_EQ(running, packing.count());
    ASSERT_TRUE(packing.runs(0));
    ASSERT_TRUE(own.batching->least_micro_batches == 1 || packing.runs(count - 1));
    ASSERT_TRUE(own.batching->least_micro_batches < 3 || running == count);
    ASSERT_EQ(packing.workload().size.tokens, total);
    if (own.batching->least_micro_batches == 1 && total <= length &&
        set->sequenceCount() <= own.batching->slots) {
      ASSERT_EQ(running, 1);
    }
  }
}

TEST(Packing, RoundsACountUpByLessThanAnEighth) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(schema::CreateBatching(builder, 0, 1, false, 128));
  const auto &batching = *flatbuffers::GetRoot<schema::Batching>(builder.GetBufferPointer());
  for (auto [count, rounded] : {std::pair(0, 128), {129, 256}, {2049, 2304}, {4900, 5000}})
    EXPECT_EQ(runtime::roundCount(count, 5000, batching), rounded);
}

} // namespace
} // namespace lfc::test
