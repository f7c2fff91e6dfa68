#pragma once

#include "tools/lib/compiler/FrontEnd.h"

namespace lfc {

/// What a rank needs.
struct Footprint {
  Footprint(const exec::Program &program, const codegen::Target &target)
      : arena(exec::memoryUseOf(program)),
        communicatorBytes(
            target.host ? 0 : target.gpu->memoryOfCommunicators(exec::communicatorPeers(program))),
        offloadedBytes(target.gpu ? 0 : arena.hostBytes) {}

  uint64_t total() const { return arena.arenaBytes + communicatorBytes + offloadedBytes; }

  exec::MemoryUse arena;
  /// On the same device: communicators, or on a CPU what is offloaded.
  uint64_t communicatorBytes, offloadedBytes;
};

/// Finds the fastest plan within `memory_limit`. It gives up, in this order, the micro-batch's
/// size, room for the experts' worst case, and saved activations.
class PlanSearch {
public:
  /// It changes `options.microBatchSize` and `options.samplingBatchSize`.
  PlanSearch(CompileOptions &options, PassRunner &runner, FrontEnd &frontEnd)
      : pipeline(pipelineOptionsFor(options)), options(options), runner(runner),
        frontEnd(frontEnd) {}

  bool hasChoices() const { return choosesRecompute() || choosesReserve() || choosesSamplingBatch; }
  /// Leaves `program` as it is after `plannedStage`. If no plan fits, it is the last one tried.
  void search();
  /// Likewise, but refuses a plan that does not fit, and runs the remaining stages.
  void plan();
  /// Makes `program` anew with the present choices, up to `last`.
  void lower(llvm::StringRef last);

  const Footprint &fullest() const {
    return *std::ranges::max_element(footprints, {}, &Footprint::total);
  }

  passes::PipelineOptions pipeline; ///< with the present choices
  std::set<int64_t> onlyLayers;     ///< those of an excerpt; else empty
  mlir::OwningOpRef<mlir::ModuleOp> program;
  uint64_t effort = 0; ///< as `Sketch` has it

private:
  bool choosesRecompute() const { return options.recompute == "auto"; }
  bool choosesReserve() const { return options.parallel.ep > 1 && !options.parallel.epReserve; }
  bool isWithinLimit() const {
    return fullest().total() <= options.memoryLimit.value_or(UINT64_MAX);
  }
  bool fits();
  bool sampleFewer();
  bool searchRecompute();

  CompileOptions &options;
  PassRunner &runner;
  FrontEnd &frontEnd;
  const bool choosesSamplingBatch = options.objective.samples() && options.samplingBatchSize == 0;
  std::vector<Footprint> footprints; ///< of the last plan, for each pipeline rank
};

} // namespace lfc
