#pragma once

#include "tools/lib/compiler/Stages.h"

#include "mlir/Support/Timing.h"

namespace lfc {

/// Owns a compilation's context, runs passes in it, and turns their diagnostics into exceptions.
class PassRunner {
public:
  /// A sketch is one of many that are made side by side, so it takes one thread and no checks.
  PassRunner(const CompileOptions &options, Instrumentation instrumentation, bool isSketch);

  /// The stages that follow `after`, or all if it is empty, up to `last`.
  void run(mlir::ModuleOp module, const passes::PipelineOptions &pipeline, llvm::StringRef after,
           llvm::StringRef last);

  /// On failure, throws the first error so far. It is an InputError if a pass refused the recipe,
  /// or if the user had a hand in the IR. Otherwise it is a RunError that begins with `what`.
  void check(mlir::LogicalResult result,
             llvm::StringRef what = "a fault in the compiler, not in the recipe") const;

  bool addsPasses() const { return !instrumentation.added.empty(); }
  /// A line of its own in --mlir-timing's report.
  mlir::TimingScope time(llvm::StringRef job) { return total.nest(job); }

  mlir::MLIRContext context;
  bool verifiesEachPass, printsIr;

private:
  const CompileOptions &options;
  Instrumentation instrumentation;
  mlir::DefaultTimingManager timing;
  mlir::TimingScope total;
  std::string firstError, refusal;
};

} // namespace lfc
