// The first load's comparison of library calls with the host's routines.

#include "runtime/device/gpu/check/SmallCase.h"
#include "test/device/Bf16.h"
#include "test/device/CudaTest.h"

#include <cstring>
#include <fstream>

namespace lfc::test {
namespace {

using enum ElementType;
using mock::gpu;
using runtime::gpu::SmallCase;
using testing::AllOf;
using testing::HasSubstr;

class LibraryCheck : public CudaTest {
protected:
  LibraryCheck() { checkLibraries(); }

  auto &commands() { return program.artifact.programs[0]->tasks[0]->commands; }

  SmallCase lastCase() {
    return SmallCase(**program.pack().programs()->Get(0)->tasks()->Get(0)->commands()->rbegin());
  }

  /// `fault` gets the check's arena, and a kernel to run there.
  template <typename Fault>
  std::string verdictWith(Fault fault) {
    std::filesystem::remove_all(cache);
    gpu.tamper = [&](const std::function<void()> &kernel) {
      fault(static_cast<std::byte *>(gpu.lastAllocation), kernel);
    };
    std::string verdict = refusal(program.pack());
    gpu.tamper = nullptr;
    return verdict;
  }

  /// Leaves only the backward command.
  schema::AttentionT &addAttention(const AttentionCase &shape) {
    schema::AttentionT &forward = *program.addAttention(shape).forward;
    forward.workspace = std::make_unique<schema::Range>(program.reserve(1 << 20));
    commands().erase(commands().end() - 2);
    return forward;
  }
};

TEST_F(LibraryCheck, SoundMatmulsPassOnceForEachKindAndGpu) {
  for (auto [input, output] : {std::pair(F32, F32), std::pair(BF16, F32), std::pair(BF16, BF16)})
    for (int options = 0; options < 16; ++options)
      program.addGemm({5, 7, 11, (options & 1) != 0, (options & 2) != 0, (options & 4) != 0,
                       (options & 8) != 0, input, output});
  program.addGemm({5, 7, 11, true, false, false, false, F32, F32, 5, 0.5, -3});
  for (int64_t m : {64, 96}) // one kind
    program.addGemm({m, 3, 2});
  int calls = std::ssize(commands());
  open();
  EXPECT_EQ(launchesAtLoad, 2 * calls - 1);
  open();
  EXPECT_EQ(launchesAtLoad, calls);
  gpu.major = 8;
  program.aimAt("cuda:sm_80");
  open();
  EXPECT_EQ(launchesAtLoad, 2 * calls - 1);
}

TEST_F(LibraryCheck, AWrongMatmulStopsEveryLoad) {
  program.addGemm({.m = 100, .n = 200, .k = 300, .bias = true, .accumulate = true});
  SmallCase small = lastCase();
  const schema::GemmT &gemm = *small.task.commands[0]->operation.AsGemm();
  auto floatsOf = [](std::byte *arena, const schema::ViewT &view) {
    return reinterpret_cast<float *>(arena + view.offset);
  };
  EXPECT_THAT(verdictWith([&](std::byte *arena, const auto &kernel) {
                kernel();
                floatsOf(arena, *gemm.c)[3] = NAN;
              }),
              AllOf(HasSubstr("cuBLASLt differs"), HasSubstr("52 x 88 x 124 matmul"),
                    HasSubstr("with a bias"), HasSubstr("element 3 of the result is nan")));
  EXPECT_TRUE(!std::filesystem::exists(cache + "/checks") ||
              std::filesystem::is_empty(cache + "/checks"));

  EXPECT_THAT(verdictWith([&](std::byte *arena, const auto &kernel) {
                kernel();
                floatsOf(arena, *gemm.c)[gemm.c->shape[1]] = 0;
              }),
              HasSubstr("wrote outside its results"));

  auto asTf32 = [&](std::byte *arena, const auto &kernel) {
    auto *words = reinterpret_cast<uint32_t *>(arena + gemm.a->offset);
    std::vector saved(words, words + gemm.a->shape[0] * gemm.a->strides[0]);
    std::ranges::transform(saved, words, [](uint32_t word) { return (word + 0x1000) & ~0x1FFFU; });
    kernel();
    std::ranges::copy(saved, words);
  };
  EXPECT_THAT(verdictWith(asTf32), HasSubstr("rounding explains"));
}

TEST_F(LibraryCheck, EveryAlgorithmIsChecked) {
  program.addGemm({4, 4, 4});
  gpu.algorithmSeconds = {1, 2, 3};
  EXPECT_THAT(verdictWith([](std::byte *, const auto &kernel) {
                if (gpu.lastAlgorithm != 2)
                  kernel();
              }),
              HasSubstr("by algorithm 3"));
}

TEST_F(LibraryCheck, Fp8IsCheckedWithItsScales) {
  schema::GemmT &gemm = program.addGemm({16, 144, 160, false, true, true, false, BF16, BF16});
  for (schema::ViewT *view : {gemm.a.get(), gemm.b.get()})
    view->type = E4M3, view->strides[0] = 160;
  gemm.scales = std::make_unique<schema::ScalesT>();
  gemm.scales->a = std::make_unique<schema::Range>(program.reserve(4096));
  gemm.scales->b = std::make_unique<schema::Range>(program.reserve(4096));
  for (schema::Scaling scaling : schema::EnumValuesScaling()) {
    gemm.scales->scaling = scaling;
    EXPECT_EQ(refusal(program.pack()), "accepted");
    uint64_t offset = lastCase().task.commands[0]->operation.AsGemm()->scales->b->offset();
    EXPECT_THAT(verdictWith([&](std::byte *arena, const auto &kernel) {
                  auto *scales = reinterpret_cast<float *>(arena + offset);
                  std::swap(scales[0], scales[1]);
                  kernel();
                  std::swap(scales[0], scales[1]);
                }),
                HasSubstr("from E4M3 to BF16"));
  }
}

TEST_F(LibraryCheck, ACacheThatCannotBeWrittenOnlyWarns) {
  program.addGemm({4, 4, 4});
  std::ofstream(cache) << "no folder";
  testing::internal::CaptureStderr();
  open();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("check the libraries again"));
}

// The host plays a library that overlooks an option. Each is as weak as real models have it.
TEST_F(LibraryCheck, EachOfAttentionsOptionsShowsInItsSmallCase) {
  using Change = std::function<void(schema::AttentionT &)>;
  auto someRange = [] { return std::make_unique<schema::Range>(); };
  Change withCache = [&](auto &own) {
    own.cached = true, own.origin = someRange(), own.whole_heads = 6;
    own.whole_length = own.k->shape[1], own.q->shape[1] = own.out->shape[1] = 1;
  };
  const std::tuple<const char *, Change, Change> options[] = {
      {"causal", [](auto &) {}, [](auto &own) { own.causal = false; }},
      {"window", [](auto &own) { own.window = 512; }, [](auto &own) { ++own.window; }},
      {"soft cap", [](auto &own) { own.softcap = 50; }, [](auto &own) { own.softcap = 0; }},
      {"ALiBi", [](auto &own) { own.alibi = true; }, [](auto &own) { own.alibi = false; }},
      {"packed", [&](auto &own) { own.spans = someRange(); }, [](auto &own) { own.spans.reset(); }},
      {"KV cache", withCache, [](auto &own) { own.cached = false; }}};
  for (const auto &[name, add, overlook] : options) {
    commands().clear();
    program.addAttention({"", 2, 1, 6, 2, 16, true, 0, 0, BF16});
    commands().pop_back();
    schema::AttentionT &attention = *commands().back()->operation.AsAttention();
    for (auto *view : {&attention.q, &attention.k, &attention.v, &attention.out})
      (*view)->shape[1] = 1024, (*view)->strides[0] *= 1024;
    add(attention);
    attention.lse->shape[2] = attention.q->shape[1];
    attention.lse->strides = {6 * attention.q->shape[1], attention.q->shape[1], 1};

    SmallCase small = lastCase();
    EXPECT_THAT(small.description, HasSubstr(name));
    EXPECT_LE(small.task.commands[0]->operation.AsAttention()->k->shape[1], 256);
    Memory expected = runtime::gpu::computeOnHost(small.task, small.draw());
    EXPECT_EQ(small.differenceOf(expected, expected), "") << name;
    overlook(*small.task.commands[0]->operation.AsAttention());
    EXPECT_THAT(small.differenceOf(runtime::gpu::computeOnHost(small.task, small.draw()), expected),
                HasSubstr("of the output"))
        << name;
  }
}

#ifdef WITH_MOCK_CUDNN
TEST_F(LibraryCheck, AWrongBackwardPassIsFound) {
  addAttention({"", 2, 20, 4, 2, 16, true, 5, 0, BF16, 0, 8});
  EXPECT_EQ(refusal(program.pack()), "accepted");
  uint64_t dk = lastCase().task.commands[1]->operation.AsAttentionGrad()->dk->offset;
  EXPECT_THAT(verdictWith([&](std::byte *arena, const auto &kernel) {
                kernel();
                writeElement(arena + dk, 2, true, 9);
              }),
              AllOf(HasSubstr("cuDNN differs"), HasSubstr("element 2 of the gradient of k")));
}

TEST_F(LibraryCheck, ASoundCudnnPassesWithEachOption) {
  // With a head size of 16 packed sequences are ragged, and with 8 they are masked.
  for (auto [size, dropout] : {std::pair(16, 0.F), std::pair(8, 0.F), std::pair(16, 0.1F)}) {
    schema::AttentionT &packed = addAttention({"", 2, 21, 6, 2, size, true, 9, dropout, BF16});
    packed.spans = std::make_unique<schema::Range>(program.reserve(sizeof(int32_t) * 2 * 2 * 21));
    packed.longest = 16, packed.segments = 5;
  }
  addAttention({"", 1, 20, 2, 2, 16, true, 0, 0.1F, BF16}).softcap = 50;
  for (int64_t queries : {1, 5}) {
    program.addAttention({"", 2, 24, 4, 2, 16, true, 0, 0, BF16});
    commands().pop_back();
    schema::AttentionT &cached = *commands().back()->operation.AsAttention();
    cached.cached = true, cached.whole_heads = 4, cached.whole_length = 24;
    cached.q->shape[1] = cached.out->shape[1] = cached.lse->shape[2] = queries;
    cached.lse->strides = {4 * queries, queries, 1};
    cached.origin = std::make_unique<schema::Range>(program.reserve(32));
    cached.workspace = std::make_unique<schema::Range>(program.reserve(1 << 20));
  }
  schema::AttentionT &share = addAttention({"", 1, 20, 3, 3, 16, true, 0, 0, BF16});
  share.alibi = true, share.whole_heads = 6, share.whole_length = 20;
  share.origin = std::make_unique<schema::Range>(program.reserve(16));
  EXPECT_EQ(refusal(program.pack()), "accepted");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(cache + "/checks"), {}),
            std::ssize(commands()));

  commands().erase(commands().begin(), commands().end() - 1);
  uint64_t origin = lastCase().task.commands[0]->operation.AsAttention()->origin->offset();
  auto takesTheFirstSlopes = [&](std::byte *arena, const auto &kernel) {
    int32_t &head = reinterpret_cast<int32_t *>(arena + origin)[1], own = std::exchange(head, 0);
    kernel();
    head = own;
  };
  EXPECT_THAT(verdictWith(takesTheFirstSlopes),
              AllOf(HasSubstr("with ALiBi"), HasSubstr("of the output")));
}

TEST_F(LibraryCheck, BothPassesMustDrawOneMask) {
  addAttention({"", 2, 20, 4, 2, 8, true, 0, 0.1F, BF16});
  EXPECT_EQ(refusal(program.pack()), "accepted");
  SmallCase small = lastCase();
  const schema::AttentionGradT &gradient = *small.task.commands[1]->operation.AsAttentionGrad();
  auto backwardDrawsAnew = [&](std::byte *arena, const auto &kernel) {
    std::byte *dv = arena + gradient.dv->offset;
    Memory before(dv, dv + 16);
    kernel();
    if (std::memcmp(before.data(), dv, before.size()) == 0)
      return;
    std::byte &seed = arena[gradient.forward->random->offset() + 2 * sizeof(uint64_t)];
    seed = ~seed;
    kernel();
    seed = ~seed;
  };
  EXPECT_THAT(verdictWith(backwardDrawsAnew),
              AllOf(HasSubstr("the mask that its forward pass draws"), HasSubstr("gradient of q")));

  const schema::ViewT &out = *gradient.forward->out;
  EXPECT_THAT(verdictWith([&](std::byte *arena, const auto &kernel) {
                kernel();
                runtime::gpu::forEachRow(out,
                                         [&](uint64_t row) { std::memset(arena + row, 0, 8); });
              }),
              HasSubstr("of the probabilities and should drop 0.25"));
}
#endif

} // namespace
} // namespace lfc::test
