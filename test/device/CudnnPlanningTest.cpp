// Asks the real cuDNN whether it has an engine for our graphs within the bounds of Workspace.h, and
// has it compile some. Whatever a chip's description lists must be among them.

#include "codegen/targets/AttentionLibrary.h"
#include "runtime/device/cuda/CudaLibraries.h"
#include "runtime/support/Error.h"
#include "test/device/CudaTest.h"
#include "test/device/mock/MockCudnn.h"
#include "tools/lib/compiler/targets/Descriptions.h"

#include <fmt/core.h>

namespace lfc::test {
namespace {

using testing::HasSubstr;

struct Case {
  const char *name;
  int64_t batch, length, heads, kvHeads, size;
  int64_t valueSize = size;
  bool causal = true;
  uint64_t window = 0;
  float dropout = 0, softcap = 0;
  bool alibi = false, packed = false;
  uint64_t longest = 0, segments = 0;
  /// The keys of a KV cache.
  int64_t capacity = 0;
  bool isTrained = capacity == 0;
  /// If not 0, the tokens that are left of `length`.
  int64_t shortened = 0;
};

class CudnnPlanning : public CudaTest, public testing::WithParamInterface<int> {
protected:
  CudnnPlanning() {
    mock::cudnn = {};
    mock::gpu.major = GetParam() / 10;
    mock::gpu.minor = GetParam() % 10;
    program.aimAt(target);
    program.addAttention({"", 1, 1, 1, 1, 8, true, 0, 0.1F, ElementType::BF16});
    device.emplace(
        runtime::gpu::GpuInfo::ofThisRank(runtime::gpu::Binding(*program.pack().target())),
        program.memory.size());
    tuner.emplace(*device);
    mock::gpu.driverWorks = false; // or NVRTC would ask the driver for its cache
    restart(false);
  }
  void TearDown() override {
    library.reset();
    device.reset();
    CudaTest::TearDown();
  }

  void restart(bool isDeterministic) {
    library.reset();
    library = openCudnn(*device, *tuner, deterministic = isDeterministic);
  }

  schema::AttentionCall callOf(const Case &shape) const {
    auto count = [](int64_t size) { return static_cast<uint64_t>(size); };
    return {count(shape.batch),  count(shape.length),    count(shape.heads), count(shape.kvHeads),
            count(shape.size),   count(shape.valueSize), shape.causal,       shape.packed,
            shape.capacity != 0, shape.dropout != 0,     deterministic};
  }

  /// Whether the compiler gives it to cuDNN.
  bool isListed(const Case &shape) const {
    std::span listed = attentionList(description, !shape.isTrained ? "forward"
                                                  : deterministic  ? "deterministic"
                                                                   : "backward");
    auto takes = [&](const char *what) { return std::ranges::count(listed, what) > 0; };
    bool isLatent = shape.size == 192 && shape.valueSize == 128 && description.hasLatentAttention;
    return (shape.softcap == 0 || takes("softcap")) && (!shape.alibi || takes("alibi")) &&
           (shape.size <= 128 || isLatent || takes("wide_heads")) &&
           (packingOf(callOf(shape), description) != schema::Packing::Masked || takes("mask")) &&
           !(deterministic && shape.dropout != 0);
  }

  /// Nothing runs, so the tensors are given their shapes without the memory to hold them.
  /// q, k and v are slices of one tensor, as the compiler lays them out.
  std::string plan(const Case &shape, std::optional<uint64_t> backwardBytes = {}) try {
    auto &commands = program.artifact.programs[0]->tasks[0]->commands;
    schema::AttentionGradT &gradient = *commands[1]->operation.AsAttentionGrad();
    schema::AttentionT &pass = *gradient.forward;
    int64_t length = shape.shortened != 0 ? shape.shortened : shape.length;
    int64_t fused = (shape.heads + shape.kvHeads) * shape.size + shape.kvHeads * shape.valueSize;
    auto resize = [&](schema::ViewT &view, int64_t heads, int64_t size, int64_t width) {
      view.shape = {shape.batch, length, heads, size};
      view.strides = {shape.length * width, width, size, 1};
    };
    for (auto [q, k, v, out] :
         {std::array{&pass.q, &pass.k, &pass.v, &pass.out},
          std::array{&gradient.dq, &gradient.dk, &gradient.dv, &gradient.d_out}}) {
      resize(**q, shape.heads, shape.size, fused);
      resize(**k, shape.kvHeads, shape.size, fused);
      resize(**v, shape.kvHeads, shape.valueSize, fused);
      resize(**out, shape.heads, shape.valueSize, shape.heads * shape.valueSize);
    }
    for (schema::ViewT *view : {pass.k.get(), pass.v.get()})
      if (int64_t size = view->shape[3], width = shape.kvHeads * size; shape.capacity != 0) {
        view->shape[1] = shape.capacity;
        view->strides = {shape.capacity * width, width, size, 1};
      }
    pass.lse->shape = {shape.batch, shape.heads, length};
    pass.lse->strides = {shape.heads * length, length, 1};
    auto rangeIf = [](bool isPresent, uint64_t bytes = 0) {
      return isPresent ? std::make_unique<schema::Range>(0, bytes) : nullptr;
    };
    pass.causal = shape.causal;
    pass.window = shape.window;
    pass.dropout = shape.dropout;
    pass.softcap = shape.softcap;
    pass.alibi = shape.alibi;
    pass.spans = rangeIf(shape.packed);
    pass.longest = shape.longest;
    pass.segments = shape.segments;
    pass.cached = shape.capacity != 0;
    pass.origin = rangeIf(pass.cached);
    pass.whole_heads = shape.heads;

    schema::AttentionCall call = callOf(shape);
    schema::Packing packing = packingOf(call, description);
    auto prepare = [&](uint64_t workspaceBytes, bool isForward) {
      pass.workspace = rangeIf(true, workspaceBytes);
      auto &commands = program.artifact.programs[0]->tasks[0]->commands;
      *commands[0]->operation.AsAttention() = pass;
      const auto *task = program.pack().programs()->Get(0)->tasks()->Get(0);
      library->prepare(*task->commands()->Get(isForward ? 0 : 1));
    };
    prepare(call.forwardBytes(packing), /*isForward=*/true);
    if (shape.isTrained)
      prepare(backwardBytes.value_or(call.backwardBytes(packing)), /*isForward=*/false);
    return "accepted";
  } catch (const InputError &error) {
    return error.what();
  }

  void expectAccepted(std::span<const Case> shapes) {
    for (Case shape : shapes) {
      shape.isTrained = shape.isTrained && isListed(shape);
      if (isListed(shape))
        EXPECT_EQ(plan(shape), "accepted")
            << shape.name << (deterministic ? ", deterministic" : "");
    }
  }

  std::string target = fmt::format("cuda:sm_{}", GetParam());
  codegen::GpuDescription description = *targets::findGpu(target).value().gpu;
  bool deterministic = false;
  std::optional<runtime::gpu::Gpu> device;
  std::optional<runtime::gpu::Tuner> tuner;
  std::unique_ptr<runtime::gpu::KernelLibrary> library;
};

// clang-format off
const Case llama = {"Llama-3.2-1B", 4, 4096, 32, 8, 64};
const Case packedLlama = {.name = "packed Llama-3.1-8B", .batch = 1, .length = 8192, .heads = 32, .kvHeads = 8, .size = 128, .packed = true, .longest = 4096, .segments = 64};
const Case packedGpt2 = {.name = "packed GPT-2", .batch = 1, .length = 4096, .heads = 12, .kvHeads = 12, .size = 64, .dropout = 0.1F, .packed = true, .longest = 1024, .segments = 16};
const Case packedGemma = {.name = "packed Gemma 2 9B", .batch = 1, .length = 8192, .heads = 16, .kvHeads = 8, .size = 256, .window = 4096, .softcap = 50, .packed = true, .segments = 16};
const Case packedBloom = {.name = "packed BLOOM", .batch = 2, .length = 2048, .heads = 16, .kvHeads = 16, .size = 64, .alibi = true, .packed = true, .segments = 256};
const Case cappedHeads = {.name = "packed Gemma 2 27B", .batch = 1, .length = 4096, .heads = 32, .kvHeads = 16, .size = 128, .softcap = 50, .packed = true, .segments = 16};
const Case images = {.name = "images", .batch = 2, .length = 8192, .heads = 16, .kvHeads = 16, .size = 72, .causal = false, .packed = true};
const Case prefill = {.name = "prefill", .batch = 8, .length = 256, .heads = 16, .kvHeads = 16, .size = 64, .alibi = true, .capacity = 2048};
const Case decode = {.name = "decode", .batch = 64, .length = 1, .heads = 32, .kvHeads = 8, .size = 128, .capacity = 8192};
const Case cappedDecode = {.name = "decode with Gemma 2", .batch = 4, .length = 1, .heads = 16, .kvHeads = 8, .size = 256, .window = 4096, .softcap = 50, .capacity = 8192};

const Case allCases[] = {
    llama, packedLlama, packedGpt2, packedGemma, packedBloom, cappedHeads, images, prefill, decode, cappedDecode,
    {"GPT-2", 16, 1024, 12, 12, 64, 64, true, 0, 0.1F},
    {"Mistral-7B", 1, 32768, 32, 8, 128, 128, true, 4096},
    {"one kv head", 8, 2048, 16, 1, 128},
    {"odd sizes", 64, 1001, 12, 4, 72, 72, true, 77, 0.1F},
    {"tiny", 1, 2, 2, 1, 8},
    {"narrow values", 2, 512, 4, 4, 96, 64},
    {"DeepSeek", 1, 4096, 128, 128, 192, 128},
    {"DeepSeek with dropout", 1, 4096, 128, 128, 192, 128, true, 0, 0.1F},
    {"Gemma", 2, 4096, 8, 1, 256},
    {"heads of 160", 2, 4096, 32, 8, 160},
    {.name = "a capped block of a ring", .batch = 1, .length = 1024, .heads = 32, .kvHeads = 16, .size = 128, .causal = false, .softcap = 50},
    {.name = "BLOOM", .batch = 2, .length = 2048, .heads = 16, .kvHeads = 16, .size = 96, .alibi = true},
    {.name = "any number of samples", .batch = 1, .length = 32768, .heads = 32, .kvHeads = 8, .size = 128, .packed = true},
    {.name = "packed SmolLM2", .batch = 3, .length = 1001, .heads = 9, .kvHeads = 3, .size = 64, .packed = true, .segments = 1024},
    {.name = "packed heads of 80", .batch = 1, .length = 2048, .heads = 32, .kvHeads = 1, .size = 80, .packed = true},
    {.name = "packed heads of 120", .batch = 1, .length = 2048, .heads = 32, .kvHeads = 8, .size = 120, .packed = true},
    {.name = "packed DeepSeek", .batch = 1, .length = 4096, .heads = 16, .kvHeads = 16, .size = 192, .valueSize = 128, .packed = true, .segments = 64},
    {.name = "packed and tiny", .batch = 1, .length = 2, .heads = 2, .kvHeads = 1, .size = 16, .packed = true, .longest = 1},
    {.name = "decode one long sequence", .batch = 1, .length = 1, .heads = 64, .kvHeads = 8, .size = 128, .capacity = 131072},
    {.name = "decode many", .batch = 512, .length = 1, .heads = 9, .kvHeads = 3, .size = 64, .capacity = 1001},
    {.name = "decode DeepSeek", .batch = 8, .length = 1, .heads = 128, .kvHeads = 128, .size = 192, .valueSize = 128, .capacity = 4096},
    {.name = "decode BLOOM", .batch = 8, .length = 1, .heads = 16, .kvHeads = 16, .size = 64, .alibi = true, .capacity = 2048},
    {.name = "decode in a window", .batch = 8, .length = 1, .heads = 32, .kvHeads = 8, .size = 128, .window = 512, .capacity = 4096},
    {.name = "prefill Gemma 2", .batch = 2, .length = 256, .heads = 16, .kvHeads = 8, .size = 256, .window = 4096, .softcap = 50, .capacity = 8192},
    {.name = "a chunk longer than its cache", .batch = 1, .length = 256, .heads = 9, .kvHeads = 3, .size = 64, .capacity = 37},
};
// clang-format on

TEST_P(CudnnPlanning, FindsAnEngineWithinTheBounds) {
  EXPECT_THAT(plan(llama, 1 << 20), HasSubstr("bytes of workspace"));
  for (bool isDeterministic : {false, true}) {
    restart(isDeterministic);
    expectAccepted(allCases);
  }
}

/// A plan takes about a second, so each chip compiles what is special to it.
TEST_P(CudnnPlanning, Compiles) {
  const std::map<int, std::vector<Case>> chosen = {
      {80, {packedLlama, cappedDecode}},
      {89, {images}},
      {90, {packedLlama, packedGemma, packedBloom, images, prefill, decode}},
      {100, {cappedHeads, packedGpt2, decode}},
      {120, {packedBloom, packedGpt2, prefill}}};
  mock::cudnn.compiles = true;
  size_t passes = 0;
  for (const Case &shape : chosen.at(GetParam())) {
    EXPECT_EQ(plan(shape), "accepted") << shape.name;
    passes += shape.isTrained ? 2 : 1;
  }
  EXPECT_EQ(mock::cudnn.compiled.size(), passes);
}

/// It takes two minutes a chip, and is for a new version of cuDNN or a change to a description.
TEST_P(CudnnPlanning, DISABLED_CompilesAll) {
  mock::cudnn.compiles = true;
  for (bool isDeterministic : {false, true}) {
    restart(isDeterministic);
    expectAccepted(allCases);
  }
}

class CudnnOnHopper : public CudnnPlanning {};

TEST_P(CudnnOnHopper, RaggedLengthsShareOnePlanOfOneFamily) {
  mock::cudnn.compiles = true;
  Case shape = packedGpt2;
  for (int64_t tokens : {4096, 128, 1152}) {
    shape.shortened = tokens;
    EXPECT_EQ(plan(shape), "accepted");
  }
  EXPECT_THAT(mock::cudnn.compiled, testing::ElementsAre(HasSubstr("_sdpa_sm90_flash_fprop"),
                                                         HasSubstr("_sdpa_sm90_flash_bprop")));
}

INSTANTIATE_TEST_SUITE_P(Chips, CudnnOnHopper, testing::Values(90),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Chips, CudnnPlanning, testing::Values(80, 89, 90, 100, 120),
                         testing::PrintToStringParamName());

} // namespace
} // namespace lfc::test
