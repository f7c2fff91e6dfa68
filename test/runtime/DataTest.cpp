#include "runtime/data/Dataset.h"
#include "runtime/data/Permutation.h"
#include "test/runtime/Fixtures.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <set>

namespace lfc::test {
namespace {

using namespace runtime;
using testing::ElementsAre;
using testing::HasSubstr;

class Sequences : public testing::Test {
protected:
  Sequences() { writeTokens(prefix, counting(43)); }

  Data open(uint64_t seed = 0) { return openData(options, format, seed, soleJob(), log); }
  std::string refusal() {
    return errorOf([&] { open(); });
  }
  std::vector<int32_t> sequence(const Dataset &data, uint64_t position) const {
    Sequence read(format);
    data.readSequence(position, read);
    read.targets.insert(read.targets.begin(), read.tokens.front());
    EXPECT_TRUE(std::equal(read.tokens.begin(), read.tokens.end(), read.targets.begin()));
    return read.targets;
  }
  std::vector<int32_t> starts(const Dataset &data, uint64_t begin, uint64_t end) const {
    std::vector<int32_t> tokens;
    for (uint64_t position = begin; position < end; ++position)
      tokens.push_back(sequence(data, position)[0]);
    return tokens;
  }

  TempFolder temp;
  std::string prefix = temp / "a";
  Log log{stderr};
  DataOptions options{.paths = {{prefix}}, .shuffle = false};
  SequenceFormat format{.seqLength = 4, .vocabulary = 70000};
};

TEST_F(Sequences, OverlapByATokenInEveryIntegerType) {
  std::set<std::string> fingerprints;
  for (auto [code, width] : {std::pair{1, 1}, {2, 1}, {3, 2}, {4, 4}, {5, 8}, {8, 2}}) {
    writeTokens(prefix, counting(43), code, width);
    Dataset data = open().training;
    EXPECT_EQ(data.epochSequences(), 10);
    EXPECT_THAT(sequence(data, 3), ElementsAre(12, 13, 14, 15, 16));
    EXPECT_THAT(sequence(data, 10), ElementsAre(0, 1, 2, 3, 4));
    fingerprints.insert(data.fingerprint());
  }
  EXPECT_EQ(fingerprints.size(), 1);
  writeTokens(prefix, counting(43, 60000), 8, 2);
  EXPECT_EQ(sequence(open().training, 0)[0], 60000);
  EXPECT_FALSE(fingerprints.contains(open().training.fingerprint()));
}

TEST_F(Sequences, RefuseATokenOutsideTheVocabulary) {
  std::vector<int64_t> tokens(300'000, 69999);
  for (int64_t bad : {int64_t{70000}, int64_t{-1}, int64_t{1} << 32}) {
    tokens.back() = bad;
    writeTokens(prefix, tokens, 5, 8);
    EXPECT_THAT(refusal(),
                HasSubstr(fmt::format("token 299999 of {}.bin has id {},", prefix, bad)));
  }
}

TEST_F(Sequences, NeedOneWholeSequence) {
  writeTokens(prefix, counting(5));
  EXPECT_EQ(open().training.epochSequences(), 1);
  writeTokens(prefix, counting(4));
  EXPECT_THAT(refusal(), HasSubstr("has 4 tokens, but one sequence of seq_length 4 needs 5"));
  writeTokens(prefix, {});
  EXPECT_THAT(refusal(), HasSubstr("has 0 tokens"));
}

TEST_F(Sequences, RefuseInconsistentFiles) {
  std::string index = get(prefix + ".idx");
  for (size_t size = 0; size < index.size(); ++size) {
    put(prefix + ".idx", index.substr(0, size));
    EXPECT_THAT(refusal(), HasSubstr(size < 34 ? "not a Megatron index" : "truncated"));
  }
  for (auto [offset, message] :
       {std::pair{9, "version 7"}, {17, "type code 7"}, {25, "truncated"}, {34, "sequence 1"}}) {
    put(prefix + ".idx", std::string(index).replace(offset, 1, "\x07"));
    EXPECT_THAT(refusal(), HasSubstr(message));
  }
  put(prefix + ".idx", index);
  fs::resize_file(prefix + ".bin", 100);
  EXPECT_THAT(refusal(), HasSubstr("lists 172 bytes of tokens"));
  fs::remove(prefix + ".bin");
  EXPECT_THAT(refusal(), HasSubstr("data.path: there is no file " + prefix + ".bin"));
}

TEST_F(Sequences, RefuseFineTuningSamples) {
  writeTokens(temp / "chat_packed_input_ids_document", counting(43));
  writeTokens(temp / "pairs_packed_chosen_input_ids_document", counting(43));
  for (const char *name : {"chat", "pairs", "chat_packed_input_ids_document.bin"}) {
    options.paths = {{temp / name}};
    EXPECT_THAT(refusal(), HasSubstr("instruction or pair samples"));
  }
}

TEST_F(Sequences, EachEpochIsAShuffleOfItsOwn) {
  std::vector<int32_t> ordered = starts(open().training, 0, 10);
  options.shuffle = true;
  std::set<std::vector<int32_t>> orders = {ordered};
  for (uint64_t seed : {1, 2}) {
    for (uint64_t begin : {0, 10}) {
      std::vector<int32_t> order = starts(open(seed).training, begin, begin + 10);
      EXPECT_TRUE(std::ranges::is_permutation(order, ordered));
      EXPECT_EQ(order, starts(open(seed).training, begin, begin + 10));
      orders.insert(order);
    }
  }
  EXPECT_EQ(orders.size(), 5);
}

TEST_F(Sequences, ABlendKeepsItsProportionsThroughout) {
  writeTokens(temp / "b", counting(21, 1000));
  writeTokens(temp / "c", counting(401, 2000));
  options.paths = {{prefix, 5}, {temp / "b", 3}, {temp / "c", 2}};
  Dataset data = open().training;
  EXPECT_EQ(data.epochSequences(), 115);
  std::array<int, 3> sequences = {10, 5, 100};
  std::array<int, 3> taken{};
  for (int position = 0; position < 1000; ++position) {
    int32_t token = sequence(data, position)[0];
    int source = token / 1000;
    ASSERT_EQ(token % 1000, taken[source]++ % sequences[source] * 4);
    ASSERT_NEAR(taken[source], (position + 1) * options.paths[source].weight / 10, 1);
  }
  options.paths = {{prefix, 0.5}, {temp / "b", 0.3}, {temp / "c", 0.2}};
  EXPECT_EQ(open().training.fingerprint(), data.fingerprint());
  options.paths[0].weight = 0.6;
  EXPECT_NE(open().training.fingerprint(), data.fingerprint());
}

TEST_F(Sequences, AValidationShareIsHeldOutWhateverTheSeed) {
  options.shuffle = true;
  options.validationShare = 0.3;
  Data data = open(1);
  EXPECT_THAT(starts(data.training, 0, 14), testing::Each(testing::Lt(28)));
  EXPECT_THAT(starts(*data.validation, 0, 3), testing::UnorderedElementsAre(28, 32, 36));
  EXPECT_EQ(starts(*open(2).validation, 0, 9), starts(*data.validation, 0, 9));
  options.validationShare = 0.99;
  EXPECT_THAT(refusal(), HasSubstr("takes all 10 sequences"));
}

TEST_F(Sequences, RandomTokensCoverTheVocabulary) {
  options.paths = {{"random"}};
  format.vocabulary = 3;
  Dataset data = open().training;
  EXPECT_EQ(data.epochSequences(), std::nullopt);
  std::vector<int32_t> tokens = starts(data, 0, 3000);
  for (int32_t token : {0, 1, 2})
    EXPECT_NEAR(std::ranges::count(tokens, token), 1000, 100);
  EXPECT_NE(starts(open(1).training, 0, 3000), tokens);
}

TEST_F(Sequences, BatchesAreCountedAsTheyAreTaken) {
  Dataset data = open().training;
  for (uint64_t size : {1, 3, 5, 16}) {
    for (uint64_t begin : {0, 7, 10}) {
      for (uint64_t end = begin; end < 35; ++end) {
        uint64_t batches = 0;
        for (uint64_t position = begin; position < end; ++batches)
          position += data.batchSequences(position, size);
        ASSERT_EQ(data.batchCount(begin, end, size), batches);
      }
    }
  }
}

TEST(Permutation, IsABijectionOfAnySize) {
  for (uint64_t size : {1, 2, 3, 64, 65, 1000, 4097}) {
    std::set<uint64_t> seen;
    for (uint64_t index = 0; index < size; ++index)
      seen.insert(permute(index, size, 5));
    EXPECT_EQ(seen.size(), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
}

TEST(Permutation, SendsNeighboursToUnrelatedPlaces) {
  constexpr uint64_t size = uint64_t{10} << 32;
  std::array<std::array<int, 10>, 10> pairs{};
  for (uint64_t index = 0; index < 20000; index += 2)
    ++pairs[permute(index, size, 1) >> 32][permute(index + 1, size, 1) >> 32];
  double chiSquared = 0;
  for (const auto &counts : pairs)
    for (int count : counts)
      chiSquared += (count - 100) * (count - 100) / 100.0;
  EXPECT_LT(chiSquared, 148); // the 99.9th percentile for 99 degrees of freedom
}

} // namespace
} // namespace lfc::test
