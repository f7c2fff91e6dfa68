include "mlir/Pass/PassBase.td"

class LfcPass<string name, string anchor> : Pass<name, anchor> {
  let dependentDialects = ["::lfc::exec::ExecDialect"];
}
class ModulePass<string name> : LfcPass<name, "::mlir::ModuleOp">;
class TaskPass<string name> : LfcPass<name, "::mlir::func::FuncOp">;

//===-- adapt --===//

def MergeProjections : ModulePass<"merge-projections"> {
  let summary = "Turns linear layers that share an input into one product";
  let description = [{
    Q, K and V, or gate and up, become segments of one parameter, and the product is split.
  }];
}

def PadVocabulary : ModulePass<"pad-vocabulary"> {
  let summary = "Pads a loss head's weight with zero rows, so that rows of logits are aligned";
  let options = [Option<"multiple", "multiple", "unsigned", "128", "Rows to round up to">];
}

def ApplyPrecision : TaskPass<"apply-precision"> {
  let summary = "Decides where values are rounded to bf16";
  let description = [{
    Products, attention, embeddings and the residual stream take and give bf16. All arithmetic
    between them stays f32. Since the rounding is explicit before autodiff, a recomputed value
    is rounded where the forward one was, however the two are fused.
  }];
  let options = [Option<"bf16", "bf16", "bool", "true", "Whether to round at all">];
}

//===-- autodiff --===//

def Differentiate : TaskPass<"differentiate"> {
  let summary = "Replaces `graph.minimize` by the backward pass";
  let description = [{
    Reverse mode. Each use of a parameter ends in its own `graph.accumulate`, so a tied weight needs
    no care. The backward pass reads forward values directly; choose-recompute revises that.
  }];
}

def ChooseRecompute : TaskPass<"choose-recompute"> {
  let summary = "Chooses which forward values the backward pass keeps, and recomputes the rest";
  let description = [{
    Elementwise values are always recomputed; row statistics, and what passes between layers, never.
    `none` keeps every product, attention and block boundary. `selective` also recomputes the
    products that widen their input, which take the most room. `full` recomputes whole layers.
  }];
  let options = [Option<"mode", "mode", "std::string", "\"none\"", "none, selective or full">];
}

def ExpandLossHead : TaskPass<"expand-loss-head"> {
  let summary = "Writes a loss head out as products and primitives, a chunk of tokens at a time";
  let description = [{
    Where each token's weight in the objective is known beforehand, one sweep gives the
    log-probabilities and both gradients, and the logits are made once.
  }];
  let options = [Option<"chunkBytes", "chunk-bytes", "uint64_t", "1 << 28",
                        "The most that a chunk's logits may take">];
}

//===-- optimizer --===//

def GroupParameters : ModulePass<"group-parameters"> {
  let summary = "Lays parameters out in the flat states of their groups";
  let description = [{
    Parameters of two or more dimensions are decayed, and the others are not. Each `graph.weight`
    becomes a read of the masters, or of their bf16 copy.
  }];
}

def AccumulateGradients : ModulePass<"accumulate-gradients"> {
  let summary = "Turns each micro-batch function into an entry point over the global batch";
  let description = [{
    The first micro-batch overwrites gradients and outputs, so nothing is zeroed. The others add to
    them, inside the product that makes the gradient where there is one.
  }];
  let options = [Option<"microBatches", "micro-batches", "unsigned", "1", "Micro-batches a step">];
}

def AddAdamw : ModulePass<"add-adamw"> {
  let summary = "Ends the `train` entry with the gradient norm, clipping and AdamW";
  let description = [{ Where the loss or the norm is not finite, every state keeps its value. }];
}

def AddInitializer : ModulePass<"add-initializer"> {
  let summary = "Adds the `initialize` and `refresh` entry points";
}

//===-- fusion --===//

def SplitReductions : TaskPass<"split-reductions"> {
  let summary = "Reduces along rows, or down few rows: what a kernel can do in parallel";
  let options = [Option<"strips", "strips", "unsigned", "64",
                        "Strips of wide rows that keep the device busy">];
}

def InsertCopies : TaskPass<"insert-copies"> {
  let summary = "Copies the values that must lie in memory, or in a given place, and do not";
  let description = [{ It also drops `graph.boundary`, which has served its purpose. }];
}

def Fuse : TaskPass<"fuse"> {
  let summary = "Gathers the primitives between two library calls into as few kernels as it can";
}

//===-- memory --===//

def Bufferize : ModulePass<"bufferize"> {
  let summary = "Lowers the graph to commands on memory";
  let description = [{
    Values are computed straight into the state or the concatenation that they are bound for, and a
    fusion stores over an input that dies with it. Equal fusions share one kernel.
  }];
}

def PlanMemory : ModulePass<"plan-memory"> {
  let summary = "Gives every buffer and allocation its offset in the arena";
  let description = [{
    Inputs come first, as one block. Allocations follow the buffers, largest first, each in the
    smallest gap that is free for its whole life. Tasks share that space.
  }];
}

def VerifyMemory : ModulePass<"verify-memory"> {
  let summary = "Checks that nothing shares memory with something else that is alive";
}
