// NVIDIA's frontend expands our description into a graph, which the mock backend computes.

#include "test/device/CudaTest.h"
#include "test/device/Reference.h"
#include "test/device/mock/MockCudnn.h"

#include <cstring>
#include <fstream>
#include <numeric>
#include <sstream>

namespace lfc::test {
namespace {

using enum ElementType;
using mock::gpu;
using schema::AttentionGradT;
using schema::AttentionT;
using testing::HasSubstr;
using Words = std::vector<int32_t>;

class CudaAttention : public CudaTest {
protected:
  static constexpr uint64_t workspaceBytes = 2 << 20;

  CudaAttention() { mock::cudnn = {}; }

  auto &commands() { return program.artifact.programs[0]->tasks[0]->commands; }

  AttentionGradT &add(const AttentionCase &shape) {
    AttentionGradT &gradient = program.addAttention(shape);
    change([&](AttentionT &pass) { pass.workspace = std::make_unique<schema::Range>(workspace); });
    return gradient;
  }

  /// Both passes of the last attention.
  void change(const std::function<void(AttentionT &)> &edit) {
    edit(*commands().end()[-2]->operation.AsAttention());
    edit(*commands().back()->operation.AsAttentionGrad()->forward);
  }

  /// Leaves the last attention so many queries a sequence, and keys, with the same strides.
  void shorten(int64_t queries, int64_t keys) {
    change([&](AttentionT &pass) {
      pass.q->shape[1] = pass.out->shape[1] = pass.lse->shape[2] = queries;
      pass.k->shape[1] = pass.v->shape[1] = keys;
      pass.lse->strides = {pass.lse->shape[1] * queries, queries, 1};
    });
    AttentionGradT &gradient = *commands().back()->operation.AsAttentionGrad();
    gradient.d_out->shape[1] = gradient.dq->shape[1] = queries;
    gradient.dk->shape[1] = gradient.dv->shape[1] = keys;
  }

  void store(const schema::Range &range, const Words &words) {
    ASSERT_EQ(range.bytes(), words.size() * sizeof(int32_t));
    std::memcpy(&program.memory[range.offset()], words.data(), range.bytes());
  }

  schema::Range place(const Words &words) {
    schema::Range range = program.reserve(words.size() * sizeof(int32_t));
    store(range, words);
    return range;
  }

  void addOrigin(const Words &words, uint64_t wholeHeads, uint64_t wholeLength) {
    schema::Range range = place(words);
    change([&](AttentionT &pass) {
      pass.origin = std::make_unique<schema::Range>(range);
      pass.whole_heads = wholeHeads;
      pass.whole_length = wholeLength;
    });
  }

  void expectRight(const AttentionGradT &gradient) { expectRight(*open(), gradient); }

  void expectRight(runtime::Device &device, const AttentionGradT &gradient) {
    Memory expected = program.memory;
    referenceAttention(expected, gradient);
    expectResult(device, gradient, expected);
  }

  void expectResult(runtime::Device &device, const AttentionGradT &gradient, Memory expected) {
    Memory found = program.run(device);
    const schema::ViewT &lse = *gradient.forward->lse;
    std::copy_n(expected.begin(), workspaceBytes, found.begin());
    if (gradient.forward->spans) // its layout is private, and the gradients depend on it
      std::copy_n(&found[lse.offset], elementCount(lse) * sizeof(float), &expected[lse.offset]);
    expectMatch(found, expected,
                {gradient.forward->out.get(), &lse, gradient.dq.get(), gradient.dk.get(),
                 gradient.dv.get()},
                0x1p-7);
  }

  schema::Range workspace = program.reserve(workspaceBytes);
};

TEST_F(CudaAttention, GroupedHeads) {
  const auto &gradient = add({"", 2, 13, 6, 2, 8, true, 0, 0, BF16});
  gpu.engineWorkspaces = {0}; // nothing to time
  expectRight(gradient);
  EXPECT_EQ(gpu.eagerLaunches, 0);
}

TEST_F(CudaAttention, NarrowValues) {
  expectRight(add({"", 2, 9, 2, 2, 24, true, 0, 0, BF16, 0, 16}));
}

TEST_F(CudaAttention, Window) {
  const auto &gradient = add({"", 1, 20, 2, 2, 16, true, 5, 0, BF16});
  expectRight(gradient);
}

TEST_F(CudaAttention, NoMask) { expectRight(add({"", 2, 7, 4, 2, 8, false, 0, 0, BF16})); }

TEST_F(CudaAttention, SoftCapInAWindow) {
  const auto &gradient = add({"", 2, 11, 4, 2, 256, true, 5, 0, BF16});
  change([](AttentionT &pass) { pass.softcap = 1.5; });
  expectRight(gradient);
}

TEST_F(CudaAttention, Alibi) {
  const auto &gradient = add({"", 2, 11, 6, 6, 8, true, 0, 0, BF16});
  change([](AttentionT &pass) { pass.alibi = true; });
  expectRight(gradient);
  addOrigin({0, 6, 0, 0}, 12, 11); // the second of two ranks
  expectRight(gradient);
}

TEST_F(CudaAttention, EachReplayReadsItsSeed) {
  const auto &gradient = add({"", 2, 12, 2, 1, 8, false, 0, 0.25F, BF16});
  auto device = open();
  for (uint32_t seed : {11, 12}) {
    // The mock draws from the library's two fields what the reference draws from the others.
    auto place = [&](Memory &memory, schema::RandomState state) {
      std::memcpy(&memory[gradient.forward->random->offset()], &state, sizeof state);
    };
    Memory expected = program.memory;
    place(expected, {seed, 3, 0, 0, 0});
    referenceAttention(expected, gradient);
    for (Memory *memory : {&expected, &program.memory})
      place(*memory, {0, 0, 0, seed, 3});
    expectResult(*device, gradient, expected);
  }
}

TEST_F(CudaAttention, DropoutKeepsToOneFamilyOfKernels) {
  add({"", 1, 8, 2, 2, 8, true, 0, 0.25F, BF16});
  gpu.engineWorkspaces = {0, 0, 0};
  gpu.engineSeconds = {{0, 1}, {1, 3}, {2, 1}};
  mock::cudnn.olderBackwardEngines = {0, 2};
  program.run(*open());
  EXPECT_EQ(gpu.lastEngine, 1);
  mock::cudnn.olderBackwardEngines.insert(1);
  EXPECT_THAT(refusal(program.pack()), HasSubstr("family sm90"));
}

TEST_F(CudaAttention, LayersShareTheirPlans) {
  for (uint64_t window : {0, 0, 0, 4})
    add({"", 1, 8, 2, 2, 8, true, window, 0, BF16});
  open();
  EXPECT_EQ(gpu.plans, 4);
}

TEST_F(CudaAttention, TakesTheFirstEngineThatIsAllowed) {
  add({"", 1, 8, 2, 2, 8, true, 0, 0, BF16});
  open();
  EXPECT_EQ(gpu.lastEngine, 0);
  program.artifact.deterministic = true;
  open();
  EXPECT_EQ(gpu.lastEngine, 1);
  gpu.engineWorkspaces = {0, workspaceBytes + 1, 0};
  open();
  EXPECT_EQ(gpu.lastEngine, 2);
  gpu.engineWorkspaces.pop_back();
  EXPECT_THAT(refusal(program.pack()), HasSubstr("bytes of workspace, and the artifact has"));
}

TEST_F(CudaAttention, TakesTheFastestEngineThatFits) {
  const auto &gradient = add({"", 1, 8, 2, 2, 8, true, 0, 0, BF16});
  gpu.engineWorkspaces = {0, workspaceBytes + 1, 0};
  gpu.engineSeconds = {{0, 3}, {1, 1}, {2, 2}};
  expectRight(gradient);
  EXPECT_EQ(gpu.lastEngine, 2);
}

TEST_F(CudaAttention, RefusesAnOldCudnn) {
  add({"", 1, 8, 2, 2, 8, true, 0, 0, BF16});
  gpu.cudnnVersion = 91500;
  EXPECT_THAT(refusal(program.pack()), testing::AllOf(HasSubstr("9.15.0"), HasSubstr("9.15.1")));
}

TEST_F(CudaAttention, LoadsWhatCudnnCompilesWith) {
  add({"", 1, 8, 2, 2, 8, true, 0, 0, BF16});
  open();
  std::stringstream mapped;
  mapped << std::ifstream("/proc/self/maps").rdbuf();
  EXPECT_THAT(mapped.str(), HasSubstr("libnvrtc-builtins.so"));
}

TEST_F(CudaAttention, RefusesWhatCudnnCannotDo) {
  schema::AttentionGradT &gradient = add({"", 1, 8, 2, 2, 264, true, 0, 0, BF16});
  EXPECT_THAT(refusal(program.pack()),
              testing::AllOf(HasSubstr("backward pass"), HasSubstr("size 264")));
  gradient.dk->offset += 2;
  EXPECT_THAT(refusal(program.pack()), HasSubstr("multiples of 16 bytes"));
}

TEST_F(CudaAttention, RefusesABlockOfARing) {
  add({"", 1, 8, 2, 2, 8, true, 4, 0, BF16});
  addOrigin({0, 0, 8, 0}, 2, 16);
  EXPECT_THAT(refusal(program.pack()), HasSubstr("block of 8 tokens in a sequence of 16"));
}

class CudaCachedAttention : public CudaAttention {
protected:
  static constexpr int32_t capacity = 12;

  /// Each of `firsts` is the place of a sequence's first query. The heads are 4 of 6.
  void expectRightAt(const Words &firsts, int64_t queries, uint64_t window, float softcap,
                     bool alibi) {
    commands().clear();
    AttentionGradT &added = add({"", std::ssize(firsts), capacity, 4, 2, 8, true, window, 0, BF16});
    shorten(queries, capacity);
    Words origins;
    for (int32_t first : firsts)
      origins.insert(origins.end(), {0, 2, first, 0});
    addOrigin(origins, 6, capacity);
    change([&](AttentionT &pass) {
      pass.cached = true;
      pass.softcap = softcap;
      pass.alibi = alibi;
    });
    AttentionGradT gradient = added;
    commands().pop_back();

    const schema::ViewT &out = *gradient.forward->out, &lse = *gradient.forward->lse;
    Memory reference = program.memory, expected = program.memory, found = program.run(*open());
    referenceAttention(reference, gradient);
    std::copy_n(expected.begin(), workspaceBytes, found.begin());
    // Queries beyond the cache are padding, with zeros for their output and any lse.
    for (int64_t at = 0, width = int64_t{4} * 8; at < elementCount(out); ++at) {
      bool isReal = firsts[at / width / queries] + at / width % queries < capacity;
      set(expected, out, at, isReal ? get(reference, out, at) : 0);
    }
    for (int64_t at = 0; at < elementCount(lse); ++at) {
      set(expected, lse, at, get(reference, lse, at));
      if (firsts[at / queries / 4] + at % queries >= capacity)
        set(found, lse, at, get(reference, lse, at));
    }
    expectMatch(found, expected, {&out, &lse}, 0x1p-7);
  }
};

TEST_F(CudaCachedAttention, ChunksAndSingleTokens) {
  for (int64_t queries : {1, 5})
    for (uint64_t window : {0, 3})
      for (int modifier : {0, 1, 2}) {
        SCOPED_TRACE(testing::PrintToString(std::tuple(queries, window, modifier)));
        expectRightAt({0, 4, 7, 9, 11}, queries, window, modifier == 1 ? 1.5 : 0, modifier == 2);
      }
}

/// sm_90 takes packed sequences as ragged ones, and sm_80 under a mask.
class CudaPackedAttention : public CudaAttention, public testing::WithParamInterface<int> {
protected:
  CudaPackedAttention() {
    gpu.major = GetParam() / 10;
    gpu.engineWorkspaces = {4096, 4096};
    program.aimAt("cuda:sm_" + std::to_string(GetParam()));
  }

  /// `lengths` are those of all sequences' samples, in order.
  static Words spansOf(const Words &lengths, int64_t sequence) {
    Words spans;
    for (int32_t length : lengths) {
      auto begin = static_cast<int32_t>(std::ssize(spans) / 2 % sequence);
      for (int32_t token = 0; token < length; ++token)
        spans.insert(spans.end(), {begin, begin + length});
    }
    return spans;
  }

  void pack(const Words &lengths, int64_t sequence, uint64_t longest, uint64_t segments) {
    schema::Range range = place(spansOf(lengths, sequence));
    change([&](AttentionT &pass) {
      pass.spans = std::make_unique<schema::Range>(range);
      pass.longest = longest;
      pass.segments = segments;
    });
  }
};

TEST_P(CudaPackedAttention, EachReplayFollowsItsSpans) {
  const auto &gradient = add({"", 2, 13, 4, 2, 16, true, 0, 0, BF16});
  pack({13, 13}, 13, 0, 0);
  auto device = open();
  for (const Words &lengths : {Words{13, 13}, Words{5, 1, 7, 2, 9, 1, 1}, Words(26, 1)}) {
    store(*gradient.forward->spans, spansOf(lengths, 13));
    expectRight(*device, gradient);
  }
}

TEST_P(CudaPackedAttention, BoundedSamples) {
  const auto &gradient = add({"", 1, 21, 3, 1, 32, true, 0, 0, BF16, 0, 16});
  for (uint64_t segments : {4, 16, 64}) {
    pack({7, 2, 7, 5}, 21, 7, segments);
    expectRight(gradient);
  }
}

TEST_P(CudaPackedAttention, WindowSoftCapAndAlibi) {
  const auto &gradient = add({"", 1, 16, 3, 3, 16, true, 4, 0, BF16});
  pack({3, 9, 4}, 16, 9, 4);
  expectRight(gradient);
  change([](AttentionT &pass) { pass.alibi = true; });
  expectRight(gradient);
  change([](AttentionT &pass) { pass.softcap = 1.5; });
  expectRight(gradient);
}

TEST_P(CudaPackedAttention, Images) {
  const auto &gradient = add({"", 2, 12, 2, 2, 72, false, 0, 0, BF16});
  pack({4, 6, 1, 1, 12}, 12, 0, 0);
  expectRight(gradient);
}

TEST_P(CudaPackedAttention, Deterministic) {
  program.artifact.deterministic = true;
  const auto &gradient = add({"", 1, 10, 2, 1, 16, true, 0, 0, BF16});
  pack({4, 6}, 10, 6, 16);
  expectRight(gradient);
}

TEST_P(CudaPackedAttention, Dropout) {
  // With a slot for each sequence, the mock numbers the scores as the reference does.
  const auto &gradient = add({"", 2, 9, 2, 1, 16, true, 0, 0.25F, BF16});
  pack({9, 9}, 9, 0, 2);
  schema::RandomState state(11, 3, 0, 11, 3);
  std::memcpy(&program.memory[gradient.forward->random->offset()], &state, sizeof state);
  expectRight(gradient);
}

TEST_P(CudaPackedAttention, ShortenedPassesKeepToTheirTokens) {
  std::vector<const AttentionGradT *> gradients;
  for (const Words &lengths : {Words{6, 6, 6, 6}, Words{3, 5}, Words{6, 4, 6}}) {
    int64_t tokens = std::accumulate(lengths.begin(), lengths.end(), 0);
    gradients.push_back(&add({"", 1, 24, 4, 2, 16, true, 0, 0, BF16}));
    shorten(tokens, tokens);
    pack(lengths, tokens, 6, 16);
  }
  auto device = open();
  EXPECT_EQ(gpu.plans, GetParam() == 90 ? 2 : 6);
  // The other commands' results are taken as they come.
  for (const AttentionGradT *gradient : gradients) {
    program.memory = program.run(*device);
    for (const auto *view :
         {gradient->forward->out.get(), gradient->dq.get(), gradient->dk.get(), gradient->dv.get()})
      for (int64_t at = 0; at < elementCount(*view); ++at)
        set(program.memory, *view, at, NAN);
    expectRight(*device, *gradient);
  }
}

TEST_P(CudaPackedAttention, WildSpansStayInsideTheTensors) {
  const auto &gradient = add({"", 1, 8, 2, 1, 16, true, 0, 0, BF16});
  pack({8}, 8, 3, 2);
  auto device = open();
  for (int32_t word : {INT32_MIN, 0, 5, INT32_MAX}) {
    store(*gradient.forward->spans, Words(16, word));
    Memory found = program.run(*device);
    std::copy_n(program.memory.begin(), workspaceBytes, found.begin());
    for (const auto *view : {gradient.forward->out.get(), gradient.forward->lse.get(),
                             gradient.dq.get(), gradient.dk.get(), gradient.dv.get()})
      for (int64_t at = 0; at < elementCount(*view); ++at)
        set(found, *view, at, get(program.memory, *view, at));
    EXPECT_TRUE(found == program.memory) << word;
  }
}

INSTANTIATE_TEST_SUITE_P(Chips, CudaPackedAttention, testing::Values(80, 90),
                         testing::PrintToStringParamName());

class CudaRaggedAttention : public CudaPackedAttention {};

TEST_P(CudaRaggedAttention, MoreSamplesThanACallHasSlots) {
  const auto &gradient = add({"", 1400, 4, 1, 1, 16, true, 0, 0, BF16});
  Words lengths;
  for (int sequence = 0; sequence < 1400; ++sequence)
    lengths.insert(lengths.end(), {1, 2, 1});
  pack(lengths, 4, 2, 0);
  expectRight(gradient);
}

TEST_P(CudaRaggedAttention, DenseGradientsNeedNoCopy) {
  const auto &gradient = add({"", 2, 6, 2, 1, 16, true, 0, 0, BF16});
  pack({2, 4, 5, 1}, 6, 0, 16);
  expectRight(gradient);
  // Of the three, only dq has no gaps.
  int spread = 0;
  auto device = open();
  mock::StandIn real = gpu.standIns.at("copyVectors");
  gpu.standIns["copyVectors"] = [&](mock::LaunchSize size, const void *argument) {
    ++spread;
    return real(size, argument);
  };
  device->measure([&] { device->invoke({}); });
  EXPECT_EQ(spread, 2);
}

TEST_P(CudaRaggedAttention, RefusesTooSmallAWorkspace) {
  add({"", 1, 8, 2, 2, 16, true, 0, 0, BF16});
  pack({8}, 8, 0, 0);
  change([](AttentionT &pass) { *pass.workspace = {0, 1024}; });
  EXPECT_THAT(refusal(program.pack()), HasSubstr("the artifact has 1024"));
}

INSTANTIATE_TEST_SUITE_P(Chips, CudaRaggedAttention, testing::Values(90),
                         testing::PrintToStringParamName());

} // namespace
} // namespace lfc::test
