include "mlir/Pass/PassBase.td"

class LfcPass<string name, string anchor> : Pass<name, anchor> {
  let dependentDialects = ["::lfc::exec::ExecDialect"];
}
class ModulePass<string name> : LfcPass<name, "::mlir::ModuleOp">;
class TaskPass<string name> : LfcPass<name, "::mlir::func::FuncOp">;

//===-- adapt --===//

def VerifyModel : ModulePass<"verify-model"> {
  let summary = "Checks that a module from outside is a model that the pipeline can train";
  let description = [{
    It has a `graph.model`, parameters that nothing has laid out, and the forward passes `@train`
    and `@evaluate`. Those have static shapes, and only inputs and outputs that a trainer knows.
  }];
}

def FreezeModel : ModulePass<"freeze-model"> {
  let summary = "Makes the parameters a base: loaded, and then neither trained nor saved";
  let description = [{ The model's `new_tensors` stay as they are. }];
  let options = [Option<"nf4", "nf4", "bool", "false", "Whether the layers' matrices are kept as NF4">];
}

def ApplyLora : ModulePass<"apply-lora"> {
  let summary = "Adds alpha / rank x B x A to linear layers of a base";
  let description = [{
    It follows freeze-model, and its errors are the user's. The adapters are trained if the first
    task has an objective.
  }];
  let options = [Option<"rank", "rank", "int64_t", "8", "A's rows, and B's columns">,
                 Option<"alpha", "alpha", "double", "16", "The scale, times the rank">,
                 ListOption<"targets", "targets", "std::string", "Modules; by default all but routers">,
                 Option<"dropout", "dropout", "double", "0", "Of an adapter's input">,
                 Option<"localLayers", "local-layers", "int64_t", "0", "How many learn by Oja's rule">,
                 Option<"localLr", "local-lr", "double", "0", "A's rate there">,
                 Option<"localLrRatio", "local-lr-ratio", "double", "1", "B's, as a multiple of it">,
                 Option<"samplesPerRow", "samples-per-row", "int64_t", "1", "2 for pairs">];
}

def TrainTokens : ModulePass<"train-tokens"> {
  let summary = "Gives a frozen embedding and head a small table each, for the tokens that train";
  let description = [{ Tied ones share theirs. It follows apply-lora. }];
  let options = [ListOption<"ids", "ids", "int64_t", "Those tokens">];
}

def FoldAdapters : ModulePass<"fold-adapters"> {
  let summary = "Adds an adapter's change inside a matmul, so that it is no tensor of its own";
  let description = [{
    The base's matmul starts from the change, forward and backward. Where a collective follows that
    matmul, the adapter's own adds to the collective's result in place. It follows localize.
  }];
}

def AddKvCache : ModulePass<"add-kv-cache"> {
  let summary = "Lets each attention keep its keys and values, and see those that it has kept";
  let description = [{
    A row's real tokens are stored at their positions, which are consecutive. It follows localize,
    so a rank keeps its own heads, and no cache needs a sharding.
  }];
  let options = [Option<"length", "length", "int64_t", "0", "Positions a row, or 0 for no cache">];
}

def AddRecurrentState : ModulePass<"add-recurrent-state"> {
  let summary = "Lets each scan and convolution go on from where the task before left it";
  let description = [{
    A scan keeps its state, and a convolution its last inputs. Only real tokens change them, and a
    row whose first token is at position 0 starts afresh. Like add-kv-cache, it follows localize.
  }];
  let options = [Option<"generates", "generates", "bool", "true", "Whether to keep anything">];
}

def VerifyRules : TaskPass<"verify-rules"> {
  let summary = "Checks that each op of a model implements the interfaces that the passes need";
}

def BuildMesh : ModulePass<"build-mesh"> {
  let summary = "Declares the mesh for a recipe's `parallel` keys";
  let description = [{
    It factors the ranks into axes so finely that every way of sharing a dimension, that of KV heads
    which are fewer than the ranks too, is a list of them. One rank gets no mesh.
  }];
  let options = [Option<"dp", "dp", "int64_t", "1", "Replicas">,
                 Option<"tp", "tp", "int64_t", "1", "Tensor ranks">,
                 Option<"sequence", "sequence", "bool", "true", "Whether those share the sequence">,
                 Option<"tpY", "tp-y", "int64_t", "1", "Of those, how many share the hidden size">,
                 Option<"pp", "pp", "int64_t", "1", "Pipeline ranks">,
                 Option<"cp", "cp", "int64_t", "1", "Context ranks">,
                 Option<"cpMode", "cp-mode", "std::string", "\"ring\"", "ring or ulysses">,
                 Option<"cpWindow", "cp-window", "int64_t", "0", "The inner ring's size, or 0">,
                 Option<"ep", "ep", "int64_t", "1", "Ranks that share the experts">];
}

def MergeProjections : ModulePass<"merge-projections"> {
  let summary = "Turns linear layers that share an input into one matmul";
  let description = [{
    Q, K and V, or gate and up, become segments of one parameter, and the matmul is split.
  }];
}

def PadVocabulary : ModulePass<"pad-vocabulary"> {
  let summary = "Pads a vocabulary with zero rows, so that ranks share it evenly and logits are aligned";
  let options = [Option<"multiple", "multiple", "unsigned", "128", "Rows to round each rank's up to">];
}

def ShardParameters : ModulePass<"shard-parameters"> {
  let summary = "Says which part of each named tensor a rank holds";
  let description = [{
    Where a matmul is split, as into Q, K and V, its weight is laid out as a block for each rank,
    with that rank's share of every part. To cut it evenly is then right. The same goes for a
    weight that is split itself.
  }];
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

def ApplyFp8 : ModulePass<"apply-fp8"> {
  let summary = "Gives the layers' matmuls FP8 operands";
  let description = [{
    Each operand is scaled along the dimension that the matmul sums over: activations and gradients
    by lines, weights by squares. Where the target cannot multiply those, the operands are rounded
    to the same values and stay bf16. It follows partitioning, so scales follow the shard.
  }];
  let options = [Option<"scaling", "scaling", "std::string", "\"\"", "block, tensor, or empty for no FP8">,
                 Option<"tensors", "tensors", "bool", "false", "Whether the target multiplies those">,
                 Option<"blocks", "blocks", "bool", "false", "And whether those">,
                 Option<"encoding", "encoding", "std::string", "\"e4m3\"", "Or e4m3fnuz, which is only rounded to">];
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
    Elementwise values and thin matmuls, such as an adapter's second, are always recomputed; row
    statistics, and what passes between layers, never. `none` keeps every other matmul, attention
    and block boundary. `selective` also recomputes the matmuls that widen their input, which take
    the most room. `full` recomputes whole layers.
  }];
  let options = [Option<"mode", "mode", "std::string", "\"none\"", "none, selective or full">,
                 ListOption<"layers", "layers", "std::string", "The first layers' own modes">];
}

def ExpandExperts : TaskPass<"expand-experts"> {
  let summary = "Writes experts out as a sort, grouped matmuls, and the gathers around them";
  let description = [{
    There is a row for each token and chosen expert, so memory does not depend on the routing. The
    routing weight is applied before the second matmul, whose result the backward pass then does
    not need. All sums are gathers, in a fixed order.

    Where ranks share the experts, the rows are exchanged around the matmuls. What does not fit a
    rank's reserve takes further rounds, which save nothing and are sent again for the gradient.
  }];
  let options = [Option<"reserve", "reserve", "double", "0",
                        "Rows to make room for, as a multiple of an even load; 0 for the worst case">];
}

def ExpandConvolutions : TaskPass<"expand-convolutions"> {
  let summary = "Writes a convolution and its gradients out as sums of shifted tokens";
  let description = [{ A shift is an index map, so all its terms are one kernel, with what follows. }];
}

def ExpandScans : TaskPass<"expand-scans"> {
  let summary = "Writes a scan and its gradients out as batches of matmuls, chunk by chunk";
  let description = [{
    Within a chunk it is a masked attention without a softmax. Between chunks a tree of sums carries
    the states. Time and memory are linear in the length, and the count of kernels logarithmic.
  }];
}

def ExpandComposites : TaskPass<"expand-composites"> {
  let summary = "Writes out each op that is left with an `ExpansionOpInterface`, such as a plugin's";
}

def ExpandLossHead : TaskPass<"expand-loss-head"> {
  let summary = "Writes a loss head out as matmuls and primitives, a chunk of tokens at a time";
  let description = [{
    Where each token's weight in the objective is known beforehand, one sweep gives the
    log-probabilities and both gradients, and the logits are made once.
  }];
  let options = [Option<"chunkBytes", "chunk-bytes", "uint64_t", "1 << 28",
                        "The most that a chunk's logits may take">];
}

//===-- partition --===//

def PropagateShardings : ModulePass<"propagate-shardings"> {
  let summary = "Gives every value a sharding, with a `dist.reshard` wherever an op needs another";
  let description = [{
    It reads only the ops' rules and the mesh. Gradients and reports stay unfinished sums, and each
    parameter is told over which axes.
  }];
}

def LowerReshards : TaskPass<"lower-reshards"> {
  let summary = "Turns each `dist.reshard` into collectives and local steps";
}

def VerifyShardings : ModulePass<"verify-shardings"> {
  let summary = "Checks every op's shardings against its rule: no sum is lost, and none doubled";
}

def Localize : ModulePass<"localize"> {
  let summary = "Rewrites a global graph as what one rank computes";
  let description = [{
    Iotas and random numbers keep their global indices, and a look-up in a table that is cut by rows
    gives zeros for other ranks' ids.
  }];
}

def ExpandAttention : TaskPass<"expand-attention"> {
  let summary = "Writes a sharded attention out as the blocks that a rank computes, and its ring";
}

def ExpandPrefixSums : TaskPass<"expand-prefix-sums"> {
  let summary = "Writes a prefix sum out in primitives, with the totals of other ranks' pieces";
}

def ExpandRowMoves : TaskPass<"expand-row-moves"> {
  let summary = "Turns each move of rows into a look-up among a rank's own rows";
}

def HideExchanges : TaskPass<"hide-exchanges"> {
  let summary = "Puts a matmul that does not need it, a shared expert's, behind each exchange";
}

def AdvanceWeightGradients : TaskPass<"advance-weight-gradients"> {
  let summary = "Puts a weight's gradient where it hides the sum of the input's gradient over ranks";
  let description = [{
    What it needs goes before the input's gradient, which thus hides a gather among that.
  }];
}

def SliceProducts : TaskPass<"slice-products"> {
  let summary = "Cuts a matmul and its collective into slices, so that the two can overlap";
  let options = [Option<"slices", "slices", "unsigned", "1", "The most slices to cut it into">];
}

def PackCollectives : TaskPass<"pack-collectives"> {
  let summary = "Copies what a collective sends or gets, where its pieces would be many and small";
}

//===-- pipeline --===//

def CutStages : ModulePass<"cut-stages"> {
  let summary = "Turns each micro-batch function into tasks, and an entry point for each rank";
  let description = [{
    A task is a stage's forward pass, its input's gradient or its weights' gradients, or several of
    those that the schedule never parts. What one task hands to another lies in a state, with a copy
    for each micro-batch that is under way at a time.
  }];
  let options = [Option<"microBatches", "micro-batches", "unsigned", "1", "Micro-batches a step">,
                 Option<"schedule", "schedule", "std::string", "\"1f1b\"", "The table to follow">,
                 Option<"chunks", "chunks", "unsigned", "1", "Stages a rank, when interleaved">,
                 ListOption<"layers", "layers", "unsigned", "Each stage's, or none to balance">];
}

def PairTasks : ModulePass<"pair-tasks"> {
  let summary = "Weaves two paired tasks into one, so that each computes while the other exchanges";
}

def VerifyRanks : ModulePass<"verify-ranks"> {
  let summary = "Plays the ranks' programs against each other, to find a mismatch or a deadlock";
}

//===-- optimizer --===//

def ApplyOptimizerRules : ModulePass<"apply-optimizer-rules"> {
  let summary = "Says how each parameter is trained, and gives Muon's matrices their slice functions";
  let description = [{
    The slice functions that the model has beforehand are what it offers, and are removed. An error
    is the user's, and names the rule and the parameter.
  }];
  let options = [Option<"optimizer", "optimizer", "std::string", "\"adamw\"", "Or muon">];
}

def GroupParameters : ModulePass<"group-parameters"> {
  let summary = "Lays parameters out in the flat states of their groups";
  let description = [{
    Parameters share a group if they are trained and decayed alike (those of two or more dimensions
    are decayed), lie on the same ranks, and have gradients that are summed over the same axes.
    Where there is such a sum, Muon or offloading, a group is one bucket of consecutive layers.
  }];
  let options = [Option<"zero", "zero", "unsigned", "1", "The stage of ZeRO">,
                 Option<"offloads", "offloads", "bool", "false", "Whether state goes to the host">,
                 Option<"bucketElements", "bucket-elements", "uint64_t", "1 << 25",
                        "What a bucket need not outgrow for a collective to run at full rate">];
}

def ReadWeights : ModulePass<"read-weights"> {
  let summary = "Turns each `graph.weight` into a read of a state, or at ZeRO's stage 3 a gather";
}

def AccumulateGradients : ModulePass<"accumulate-gradients"> {
  let summary = "Sums gradients and reports over a step's micro-batches, and gradients over ranks";
  let description = [{
    The first micro-batch overwrites gradients and outputs, so nothing is zeroed. The others add to
    them, inside the matmul that makes the gradient where there is one. A bucket is reduced as soon
    as it is complete: in the last micro-batch, or from ZeRO's stage 2 on in each.
  }];
}

def FinishSums : ModulePass<"finish-sums"> {
  let summary = "Sums outputs over all ranks, and the gradients that pipeline ranks share";
}

def AddAdamw : ModulePass<"add-adamw"> {
  let summary = "Ends the `train` entry with the gradient norm, clipping and AdamW";
  let description = [{ Where the loss or the norm is not finite, every state keeps its value. }];
}

def AddMuon : ModulePass<"add-muon"> {
  let summary = "Ends the `train` entry with Muon, for the groups that take it";
  let description = [{
    Momentum and the update are elementwise, on a rank's shards. Between them each matrix goes to
    one owner, which runs its slice function on a stack of such. `optimizer/Owners.h` has the plan.
  }];
  let options = [Option<"momentum", "momentum", "double", "0.95", "Its coefficient">,
                 Option<"nesterov", "nesterov", "bool", "true", "Whether to look a step ahead">,
                 Option<"bf16", "bf16", "bool", "false", "Whether matrices travel in bf16">,
                 Option<"waveElements", "wave-elements", "uint64_t", "1 << 27",
                        "About the most of a rank's elements that are under way at a time">];
}

def ExpandOrthogonalize : TaskPass<"expand-orthogonalize"> {
  let summary = "Writes `graph.orthogonalize` out as Newton-Schulz steps, in batches of matmuls";
  let options = [Option<"steps", "steps", "unsigned", "5", "How many">,
                 Option<"coefficients", "coefficients", "std::string", "\"simple\"", "Their set">,
                 Option<"scale", "scale", "std::string", "\"match_rms_adamw\"", "The result's">,
                 Option<"bf16", "bf16", "bool", "false", "Whether the matmuls are in bf16">];
}

def AddBiasUpdate : ModulePass<"add-bias-update"> {
  let summary = "Ends the `train` entry by moving each correction bias towards even counts";
}

def AddLocalUpdate : ModulePass<"add-local-update"> {
  let summary = "Ends the `train` entry by taking its mean change from each `local` parameter";
}

def AddInitializer : ModulePass<"add-initializer"> {
  let summary = "Adds the `initialize` and `refresh` entry points, and one that draws a base";
  let options = [Option<"draws", "draws", "bool", "true", "Whether fresh weights are ever wanted">];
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

def LimitTokens : ModulePass<"limit-tokens"> {
  let summary = "Marks the ops that need compute only the tokens that a micro-batch really has";
  let description = [{
    An input's extent is followed through every op that keeps rows apart, and from task to task. An
    op that works on blocks of tokens, as a scan's do, follows it in whole blocks. One that mixes all
    rows gets zeros for those that were skipped, but a weight's gradient sums fewer terms.
  }];
}

def LimitRows : TaskPass<"limit-rows"> {
  let summary = "Lets a fusion skip the rows past its extent, or those that no expert has";
}

//===-- memory --===//

def Bufferize : ModulePass<"bufferize"> {
  let summary = "Lowers the graph to commands on memory";
  let description = [{
    Values are computed straight into the state or the concatenation that they are bound for, and a
    fusion stores over an input that dies with it. Equal fusions share one kernel.
  }];
}

def OverlapCollectives : TaskPass<"overlap-collectives"> {
  let summary = "Puts each wait off, so that other commands run beside its collective";
  let description = [{
    Kernels that need the collective are put off with it. The wait comes when a library call or
    another collective needs it, or when the next one on its channel has started: so a channel is
    never idle, and holds the memory of two collectives at most. Experts' rows wait until needed.
  }];
}

def Offload : ModulePass<"offload"> {
  let summary = "Keeps optimizer state, or saved activations, in host memory between their uses";
  let description = [{
    A task is cut into periods: a layer's forward or backward pass, or in an optimizer's task the
    work on one bucket. What a period needs is fetched during the one before, and what it has
    written goes back during the one after. Masters go too, unless a micro-batch reads them.
  }];
  let options = [Option<"optimizer", "optimizer", "bool", "false", "Whether to offload its state">,
                 Option<"activations", "activations", "bool", "false", "Whether to offload those">];
}

def PlanMemory : ModulePass<"plan-memory"> {
  let summary = "Gives every buffer and allocation its offset in the arena";
  let description = [{
    Inputs come first, as one block. Allocations follow the buffers, largest first, each in the
    smallest gap that is free for its whole life. Tasks share that space. Host memory is laid out
    in the same way.
  }];
}

def VerifyMemory : ModulePass<"verify-memory"> {
  let summary = "Checks that nothing shares memory with something else that is alive";
}

def VerifyStreams : ModulePass<"verify-streams"> {
  let summary = "Checks that no two streams touch the same memory without an order between them";
  let description = [{ And that each task finds its own micro-batch in what others hand to it. }];
}
