#include "test/gpu/AttentionKernels.h"

#include "codegen/gpu/attention/NamedSettings.h"
#include "codegen/gpu/plain/PlainKernels.h"
#include "codegen/tiles/attention/Backward.h"
#include "codegen/tiles/attention/Forward.h"
#include "test/gpu/HarnessState.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/FormatVariadic.h"

#include <random>
#include <stdexcept>

using namespace mlir;
using namespace lfc::codegen;

namespace lfc::test {
namespace {

AttentionProblem problemOf(Kernels::State &state, const AttentionSetup &setup) {
  Builder b(&state.context);
  auto heads = [&](int64_t rows, int64_t count, int64_t size) {
    int64_t pitch = size + setup.padding;
    return MemRefType::get(
        {setup.batch, rows, count, size},
        setup.element == Element::Bf16 ? b.getBF16Type() : b.getF32Type(),
        b.getAttr<StridedLayoutAttr>(0, ArrayRef{rows * count * pitch, count * pitch, pitch, 1L}));
  };
  auto parse = [&](const std::string &text) {
    OwningOpRef<Operation *> function = parseSourceString(text, &state.context);
    if (!function)
      throw std::runtime_error(state.messages);
    return ScalarFunction(cast<func::FuncOp>(function.release()));
  };
  auto settings = graph::AttentionAttr::get(
      {.scale = b.getF32FloatAttr(setup.scale),
       .causal = setup.causal,
       .window = setup.window,
       .wholeHeads = setup.wholeHeads,
       .wholeLength = setup.wholeLength,
       .softcap = setup.softcap != 0 ? b.getF32FloatAttr(setup.softcap) : nullptr,
       .alibi = setup.alibi,
       .chunk = setup.chunk});
  FailureOr<ScoreFunction> score = setup.scoreFunction.empty()
                                       ? scoreFunctionOf(settings, setup.heads)
                                       : ScoreFunction::of(parse(setup.scoreFunction));
  if (failed(score))
    throw std::runtime_error(state.messages);
  return {.q = heads(setup.queries, setup.heads, setup.size),
          .k = heads(setup.keys(), setup.kvHeads, setup.size),
          .v = heads(setup.keys(), setup.kvHeads, setup.valueSize),
          .out = heads(setup.queries, setup.heads, setup.valueSize),
          .scale = setup.scale,
          .mask = setup.maskFunction.empty() ? maskFunctionOf(settings) : parse(setup.maskFunction),
          .score = *score,
          .dropout = setup.dropout,
          .wholeHeads = setup.wholeHeads,
          .wholeLength = setup.wholeLength,
          .cached = setup.cache > 0,
          .spanWords = setup.spanWords,
          .longest = setup.length(),
          .hasGaps = setup.hasGaps()};
}

} // namespace

AddedAttention addAttentionKernels(Kernels &kernels, const AttentionSetup &setup,
                                   const AttentionChoice &choice) {
  Kernels::State &state = *kernels.state;
  AttentionProblem problem = problemOf(state, setup);
  AttentionGradProblem gradient{problem, problem.out, problem.q, problem.k, problem.v};
  KernelSite forwardSite = state.site("attention"), backwardSite = state.site("backward");
  if (!choice.isTiled) {
    state.kernels.push_back(emitAttentionKernel(forwardSite, problem));
    if (!problem.cached)
      llvm::append_range(state.kernels, emitAttentionGradKernels(backwardSite, gradient));
    return {0, setup.batch * setup.heads * setup.queries, "plain"};
  }

  const GpuDescription &gpu = *state.target.gpu;
  AddedAttention added;
  std::mt19937 generator(choice.seed.value_or(0));
  auto tilingOf = [&](const tiles::SweepShape &shape) {
    std::vector<tiles::Tiling> all = tiles::tilingsFor(shape, gpu);
    if (all.empty())
      throw std::runtime_error("no tiling fits");
    tiles::Tiling own = all[choice.seed ? generator() % all.size() : 0];
    added.tilings += llvm::formatv("[{0}x{1}, {2} warps, {3} across, {4} slices, {5} stages{6}] ",
                                   own.own, own.visited, own.warps, own.warpColumns, own.slices,
                                   own.stages, own.holdsFragments ? ", fragments" : "");
    return own;
  };
  tiles::OperandFacts facts{setup.isAligned ? 16 : 2, setup.extent > 0 ? 1 : 0};
  tiles::AttentionForward forward(problem, facts, gpu);
  llvm::append_range(state.kernels, forward.emit(forwardSite, tilingOf(forward.shape())));
  added.forwardWorkspace = forward.workspaceFloats();
  if (problem.cached)
    return added;
  tiles::AttentionBackward backward(gradient, facts, gpu);
  backward.parts = choice.parts > 0 ? choice.parts : backward.parts;
  tiles::Tiling ofKeys = tilingOf(backward.keyShape()), ofQueries = tilingOf(backward.queryShape());
  llvm::append_range(state.kernels, backward.emit(backwardSite, ofKeys, ofQueries));
  added.backwardWorkspace = backward.workspaceFloats();
  return added;
}

} // namespace lfc::test
