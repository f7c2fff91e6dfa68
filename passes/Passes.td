include "mlir/Pass/PassBase.td"

class LfcPass<string name, string anchor> : Pass<name, anchor> {
  let dependentDialects = ["::lfc::exec::ExecDialect"];
}
class ModulePass<string name> : LfcPass<name, "::mlir::ModuleOp">;
class TaskPass<string name> : LfcPass<name, "::mlir::func::FuncOp">;

//===-- adapt --===//

def VerifyModel : ModulePass<"verify-model"> {
  let summary = "Checks that a module from outside is a trainable model";
  let description = [{
    It needs a `graph.model`, parameters that are not yet laid out, and the forward passes `@train`
    and `@evaluate`, with static shapes and only the inputs and outputs that a trainer knows.
  }];
}

def FreezeModel : ModulePass<"freeze-model"> {
  let summary = "Makes all but the `new_tensors` a base model: loaded, never trained or saved";
  let options = [Option<"nf4", "nf4", "bool", "false", "NF4 for the layers' matrices (QLoRA)">];
}

def ApplyLora : ModulePass<"apply-lora"> {
  let summary = "Adds LoRA's alpha / rank x B x A to the linear layers of a frozen model";
  let description = [{
    The adapters train if the first task has an objective. Its errors are the user's.
  }];
  let options = [Option<"rank", "rank", "int64_t", "8", "LoRA's r">,
                 Option<"alpha", "alpha", "double", "16", "LoRA's alpha">,
                 ListOption<"targets", "targets", "std::string", "Modules; by default all but routers">,
                 Option<"dropout", "dropout", "double", "0", "Dropout on an adapter's input">,
                 Option<"localLayers", "local-layers", "int64_t", "0", "Layers under Oja's rule">,
                 Option<"localLr", "local-lr", "double", "0", "A's learning rate there">,
                 Option<"localLrRatio", "local-lr-ratio", "double", "1", "B's, as a multiple of it">,
                 Option<"sideCount", "sides", "int64_t", "1", "2 for pairs">];
}

def TrainTokens : ModulePass<"train-tokens"> {
  let summary = "Gives a frozen embedding and head a small table of trainable tokens";
  let description = [{ Tied weights share one. It follows apply-lora. }];
  let options = [ListOption<"ids", "ids", "int64_t", "The tokens to train">];
}

def AddReference : ModulePass<"add-reference"> {
  let summary = "Computes each `graph.reference` from frozen copies of the trained parameters";
  let description = [{
    What is frozen already is not copied, so under LoRA only the adapters are. The second forward pass
    goes a layer at a time beside the first, so that ZeRO 3 gathers a base's layer once for both.
  }];
}

def FoldAdapters : ModulePass<"fold-adapters"> {
  let summary = "Fuses the addition of an adapter's output into a matmul, to save its tensor";
  let description = [{
    The base matmul accumulates onto that output, forward and backward. If a collective follows it,
    the adapter's matmul accumulates onto the collective's result instead. It follows localize.
  }];
  let options = [Option<"joins", "joins", "bool", "false",
                        "Give merged projections one low-rank matmul, which a kernel can take in">];
}

def AddKvCache : ModulePass<"add-kv-cache"> {
  let summary = "Gives each attention of a task that generates a KV cache";
  let description = [{
    A sequence's real tokens are stored at their positions, which are consecutive. It follows
    localize, so a rank caches its own heads and no cache needs a sharding.
  }];
  let options = [Option<"rings", "rings", "bool", "true", "Cache only the window of a layer that has one">];
}

def AddRecurrentState : ModulePass<"add-recurrent-state"> {
  let summary = "Carries the state of each scan and delta rule, and each convolution's last inputs, between tasks";
  let description = [{
    Padding leaves them unchanged, and position 0 resets them. It follows localize.
  }];
}

def AddCacheTasks : ModulePass<"add-cache-tasks"> {
  let summary = "Adds the tasks that copy a prompt's cache to other sequences, and that zero all caches";
  let description = [{
    `copy_cache` takes a chunk of positions for each sequence, from that sequence's source.
    `clear_cache` is for a program that also trains, where activations take the caches' place.
  }];
}

def VerifyRules : TaskPass<"verify-rules"> {
  let summary = "Checks that each op of a model implements the interfaces that the passes need";
}

def BuildMesh : ModulePass<"build-mesh"> {
  let summary = "Declares the device mesh for a recipe's `parallel` keys";
  let description = [{
    Its axes are so fine that every sharding is a list of them, even with fewer KV heads than ranks.
    A single rank gets no mesh.
  }];
  let options = [Option<"dp", "dp", "int64_t", "1", "Data-parallel size">,
                 Option<"tp", "tp", "int64_t", "1", "Tensor-parallel size">,
                 Option<"sequence", "sequence", "bool", "true", "Sequence parallelism">,
                 Option<"tpY", "tp-y", "int64_t", "1", "tp's factor along the hidden size">,
                 Option<"pp", "pp", "int64_t", "1", "Pipeline-parallel size">,
                 Option<"cp", "cp", "int64_t", "1", "Context-parallel size">,
                 Option<"cpMode", "cp-mode", "std::string", "\"ring\"", "ring or ulysses">,
                 Option<"cpWindow", "cp-window", "int64_t", "0", "The inner ring's size, or 0">,
                 Option<"ep", "ep", "int64_t", "1", "Expert-parallel size">];
}

def MergeProjections : ModulePass<"merge-projections"> {
  let summary = "Fuses linear layers that share an input, such as Q, K and V, into one matmul";
}

def PadVocabulary : ModulePass<"pad-vocabulary"> {
  let summary = "Pads the vocabulary with zero rows, so that shards are even and logits aligned";
  let options = [Option<"multiple", "multiple", "unsigned", "128", "Alignment of a head's shard">];
}

def ShardParameters : ModulePass<"shard-parameters"> {
  let summary = "Records each rank's shard of each checkpoint tensor";
  let description = [{
    A weight that is split, or whose matmul is (as in fused QKV), is laid out rank by rank, each
    block with a share of every part, so that it shards evenly.
  }];
}

def ApplyPrecision : TaskPass<"apply-precision"> {
  let summary = "Inserts the casts of bf16 mixed precision";
  let description = [{
    Matmuls, attention, embeddings and the residual stream are bf16, and the arithmetic between them
    f32. Casts precede autodiff, so a recomputed value is rounded as the forward one, however fused.
  }];
  let options = [Option<"bf16", "bf16", "bool", "true", "Use bf16; else do nothing">];
}

def ApplyFp8 : ModulePass<"apply-fp8"> {
  let summary = "Quantizes the operands of the layers' matmuls to FP8";
  let description = [{
    Block scales run along the contracted dimension: 1D for activations and gradients, 2D for
    weights. Where the target has no such GEMM, operands are rounded to the same values and stay
    bf16. It follows partitioning, so scales are per shard.
  }];
  let options = [Option<"scaling", "scaling", "std::string", "\"\"", "block, tensor, or empty for no FP8">,
                 Option<"tensors", "tensors", "bool", "false", "Target has per-tensor FP8 GEMMs">,
                 Option<"blocks", "blocks", "bool", "false", "Target has blockwise FP8 GEMMs">,
                 Option<"encoding", "encoding", "std::string", "\"e4m3\"", "e4m3, or e4m3fnuz (rounding only)">];
}

//===-- autodiff --===//

def Differentiate : TaskPass<"differentiate"> {
  let summary = "Replaces `graph.minimize` by the backward pass, by reverse-mode autodiff";
  let description = [{
    Each use of a parameter gets its own `graph.accumulate`, which covers tied weights. Forward
    values are read directly until choose-recompute.
  }];
}

def ChooseRecompute : TaskPass<"choose-recompute"> {
  let summary = "Applies activation checkpointing";
  let description = [{
    Elementwise ops and low-rank matmuls, such as LoRA's B, are always recomputed; row statistics
    and values that cross layers, never. `none` saves every other matmul, attention and block
    boundary. `selective` also recomputes the matmuls that widen their input, whose results are the
    largest. `full` recomputes whole layers.
  }];
  let options = [Option<"mode", "mode", "std::string", "\"none\"", "none, selective or full">,
                 ListOption<"layers", "layers", "std::string", "Modes of the first layers">];
}

def ExpandExperts : TaskPass<"expand-experts"> {
  let summary = "Lowers an MoE layer to a sort by expert, grouped GEMMs and gathers";
  let description = [{
    There is a row per token and chosen expert, so memory does not depend on routing. Routing
    weights apply before the second GEMM, so its result is not saved. Sums are gathers, in a fixed
    order.

    Expert parallelism adds an all-to-all on each side. Tokens beyond a rank's reserve take further
    rounds, which save nothing and are sent again in the backward pass.
  }];
  let options = [Option<"reserve", "reserve", "double", "0",
                        "Capacity, as a multiple of a balanced load; 0 for the worst case">,
                 Option<"foldsAdapters", "folds-adapters", "bool", "false",
                        "Accumulate each base's GEMM onto its adapter's, which a kernel can take in">];
}

def NarrowAcrossScans : TaskPass<"narrow-across-scans"> {
  let summary = "Keeps f32 activations out of memory while a bf16 scan's gradient runs";
  let description = [{
    No kernel spans that gradient, so a value that is made before it and used after it is stored. One
    that is only rounded afterwards is rounded before, and one that was recomputed, as the
    convolution is, is recomputed once more.
  }];
}

def ExpandConvolutions : TaskPass<"expand-convolutions"> {
  let summary = "Lowers a convolution and its gradients to sums of shifted tokens, which fuse";
}

def ExpandScans : TaskPass<"expand-scans"> {
  let summary = "Lowers a scan and its gradients to batched matmuls over chunks";
  let description = [{
    Within a chunk it is masked attention without softmax, and a tree of sums carries states between
    chunks. Time and memory are linear in the length, and the kernel count logarithmic.

    A scan that starts from no state stays whole if the target has kernels for it, and no ring shares
    its sequence. Tensor cores take bf16, in sizes that are multiples of 8.
  }];
  let options = [Option<"kernelHeadSize", "kernel-head-size", "unsigned", "0",
                        "The largest head size that the target's kernels take">,
                 Option<"kernelStateSize", "kernel-state-size", "unsigned", "0",
                        "And the largest state size">,
                 Option<"tensorCores", "tensor-cores", "bool", "true",
                        "Whether they are a GPU's, or else a CPU's">];
}

def ExpandDeltaRules : TaskPass<"expand-delta-rules"> {
  let summary = "Lowers a gated delta rule and its gradients to batched matmuls over chunks";
  let description = [{
    Within a chunk it inverts a triangular matrix by doubling blocks. A chunk then changes the state by
    an affine map, and a tree of those carries states between chunks. Time and memory are linear in the
    length, and the kernel count logarithmic.

    It stays whole where a scan would. On tensor cores, heads with a decay for each channel need keys
    of their own too.
  }];
  let options = [Option<"kernelValueSize", "kernel-value-size", "unsigned", "0",
                        "The largest value size that the target's kernels take">,
                 Option<"kernelKeySize", "kernel-key-size", "unsigned", "0",
                        "And the largest key size">,
                 Option<"tensorCores", "tensor-cores", "bool", "true",
                        "Whether they are a GPU's, or else a CPU's">];
}

def ExpandComposites : TaskPass<"expand-composites"> {
  let summary = "Lowers each remaining op with an `ExpansionOpInterface`, such as a plugin's";
}

def ExpandLossHead : TaskPass<"expand-loss-head"> {
  let summary = "Lowers a loss head to matmuls and primitives, a chunk of tokens at a time";
  let description = [{
    If each token's loss weight is known beforehand, the logits are computed once, for the
    log-probabilities and both gradients.
  }];
  let options = [Option<"chunkBytes", "chunk-bytes", "uint64_t", "1 << 28",
                        "Limit on a chunk's logits">];
}

//===-- partition --===//

def PropagateShardings : ModulePass<"propagate-shardings"> {
  let summary = "Gives every value a sharding, with a `dist.reshard` where an op needs another";
  let description = [{
    It reads only the ops' sharding rules and the mesh. Gradients and metrics stay partial sums, and
    each parameter records over which axes.
  }];
}

def LowerReshards : TaskPass<"lower-reshards"> {
  let summary = "Lowers each `dist.reshard` to collectives and local ops";
}

def VerifyShardings : ModulePass<"verify-shardings"> {
  let summary = "Checks each op's shardings against its rule: no reduction is lost or doubled";
}

def Localize : ModulePass<"localize"> {
  let summary = "Rewrites the global graph as one rank's SPMD program";
  let description = [{
    Iotas and random numbers keep their global indices. A vocabulary-parallel embedding gives zeros
    for other ranks' ids.
  }];
}

def ExpandAttention : TaskPass<"expand-attention"> {
  let summary = "Lowers a sharded attention to a rank's blocks, and ring attention's sends";
}

def ExpandPrefixSums : TaskPass<"expand-prefix-sums"> {
  let summary = "Lowers a prefix sum to primitives, adding the totals of other ranks' shards";
}

def ExpandRowMoves : TaskPass<"expand-row-moves"> {
  let summary = "Lowers `graph.move_rows` to a rank-local gather";
}

def HideExchanges : TaskPass<"hide-exchanges"> {
  let summary = "Overlaps each MoE all-to-all with an independent matmul, a shared expert's";
}

def AdvanceWeightGradients : TaskPass<"advance-weight-gradients"> {
  let summary = "Moves a weight gradient's matmul up, to overlap the input gradient's reduction";
  let description = [{
    Its operands move above the input gradient's matmul, which thus overlaps their all-gather.
  }];
}

def SliceMatmuls : TaskPass<"slice-products"> {
  let summary = "Slices a matmul and its collective, so that the two overlap";
  let options = [Option<"slices", "slices", "unsigned", "1", "The most slices per matmul">];
}

def PackCollectives : TaskPass<"pack-collectives"> {
  let summary = "Packs a collective's input or output, where it would be many small messages";
}

//===-- pipeline --===//

def CutStages : ModulePass<"cut-stages"> {
  let summary = "Cuts each function into pipeline stages, and gives each rank its schedule";
  let description = [{
    A task is a stage's forward pass, input gradient or weight gradients, or several that the
    schedule never separates. Values between tasks lie in states, with a copy per micro-batch in
    flight.
  }];
  let options = [Option<"microBatches", "micro-batches", "unsigned", "1", "Micro-batches per step">,
                 Option<"schedule", "schedule", "std::string", "\"1f1b\"", "The pipeline schedule">,
                 Option<"chunks", "chunks", "unsigned", "1", "Virtual stages per rank">,
                 ListOption<"layers", "layers", "unsigned", "Layers per stage; none to balance">];
}

def PairTasks : ModulePass<"pair-tasks"> {
  let summary = "Interleaves two paired tasks, so that each computes during the other's all-to-all";
}

def VerifyRanks : ModulePass<"verify-ranks"> {
  let summary = "Simulates the ranks' programs together, to find a mismatch or a deadlock";
}

//===-- optimizer --===//

def ApplyOptimizerRules : ModulePass<"apply-optimizer-rules"> {
  let summary = "Assigns each parameter its optimizer, and Muon's matrices their slice functions";
  let description = [{
    The model's own slice functions are offers, and are removed. An error is the user's, and names
    the rule and the parameter. A parameter that the loss has no gradient for is frozen.
  }];
  let options = [Option<"optimizer", "optimizer", "std::string", "\"adamw\"", "adamw or muon">];
}

def GroupParameters : ModulePass<"group-parameters"> {
  let summary = "Lays parameters out in the flat buffers of their groups";
  let description = [{
    A group shares its optimizer settings, weight decay (from two dimensions on), ranks and gradient
    reduction axes. With a reduction, Muon or offloading, it is one bucket of consecutive layers.
  }];
  let options = [Option<"zero", "zero", "unsigned", "1", "The ZeRO stage">,
                 Option<"offloads", "offloads", "bool", "false", "Optimizer state is offloaded">,
                 Option<"packs", "packs", "bool", "false", "Pack the optimizer state of matrices">,
                 Option<"bucketElements", "bucket-elements", "uint64_t", "1 << 25",
                        "The bucket size at which a collective reaches full bandwidth">];
}

def ReadWeights : ModulePass<"read-weights"> {
  let summary = "Lowers each `graph.weight` to a read, or under FSDP (ZeRO-3) to an all-gather";
}

def AccumulateGradients : ModulePass<"accumulate-gradients"> {
  let summary = "Accumulates gradients and metrics over micro-batches, and reduces gradients";
  let description = [{
    The first micro-batch overwrites, so nothing is zeroed. The others add, inside the gradient's
    matmul if it has one. A bucket is reduced once complete: in the last micro-batch, or from ZeRO-2
    on in each.
  }];
}

def FinishSums : ModulePass<"finish-sums"> {
  let summary = "All-reduces the outputs, and the gradients that pipeline ranks share";
}

def AddAdamw : ModulePass<"add-adamw"> {
  let summary = "Appends the gradient norm, clipping and AdamW to the `train` entry";
  let description = [{ A step whose loss or norm is not finite changes no state. }];
}

def AddMuon : ModulePass<"add-muon"> {
  let summary = "Appends Muon to the `train` entry, for the groups that use it";
  let description = [{
    Momentum and the update are elementwise, on shards. Between them each matrix goes to one owner
    rank, which runs its slice function on a stack of them; see `passes/optimizer/Owners.h`.
  }];
  let options = [Option<"momentum", "momentum", "double", "0.95", "The momentum coefficient">,
                 Option<"nesterov", "nesterov", "bool", "true", "Use Nesterov momentum">,
                 Option<"bf16", "bf16", "bool", "false", "Send matrices in bf16">,
                 Option<"waveElements", "wave-elements", "uint64_t", "1 << 27",
                        "Rough limit on a rank's elements in flight">];
}

def ExpandOrthogonalize : TaskPass<"expand-orthogonalize"> {
  let summary = "Lowers `graph.orthogonalize` to Newton-Schulz steps, as batched matmuls";
  let options = [Option<"steps", "steps", "unsigned", "5", "Newton-Schulz steps">,
                 Option<"coefficients", "coefficients", "std::string", "\"simple\"", "Coefficient set">,
                 Option<"scale", "scale", "std::string", "\"match_rms_adamw\"", "Output scale">,
                 Option<"bf16", "bf16", "bool", "false", "Run the matmuls in bf16">];
}

def AddBiasUpdate : ModulePass<"add-bias-update"> {
  let summary = "Appends the load-balancing update of each router's bias to the `train` entry";
}

def AddLocalUpdate : ModulePass<"add-local-update"> {
  let summary = "Ends the `train` entry by subtracting each `local` parameter's mean change";
}

def AddInitializer : ModulePass<"add-initializer"> {
  let summary = "Adds the entries `initialize`, `refresh` and, for a base model, `initialize_base`";
  let options = [Option<"draws", "draws", "bool", "true", "Draw random initial weights">];
}

def StoreFp8Weights : ModulePass<"store-fp8-weights"> {
  let summary = "Quantizes weights to FP8 where they are updated, and not in each micro-batch";
  let description = [{
    Where a group's bf16 copy is read only to be quantized, its two FP8 orientations and their
    scales take its place. Under FSDP (ZeRO-3) each pass then gathers the one that it needs.
  }];
  let options = [Option<"microBatches", "micro-batches", "unsigned", "1", "Micro-batches in a step">];
}

//===-- fusion --===//

def SplitReductions : TaskPass<"split-reductions"> {
  let summary = "Splits reductions into parallel ones: along rows, or down a few rows";
  let options = [Option<"strips", "strips", "unsigned", "64",
                        "Strips of wide rows that fill the device">];
}

def InsertCopies : TaskPass<"insert-copies"> {
  let summary = "Copies the values that must lie in memory, or in a given place, and do not";
  let description = [{ It also drops `graph.boundary`. }];
}

def Fuse : TaskPass<"fuse"> {
  let summary = "Fuses the primitives between library calls into as few kernels as it can";
}

def LimitTokens : ModulePass<"limit-tokens"> {
  let summary = "Marks the ops that can skip a micro-batch's padding tokens";
  let description = [{
    An input's extent propagates through per-token ops and across tasks; in whole blocks through a
    blockwise op, such as a scan's. An op that mixes all tokens gets zeros for the skipped ones, but
    a weight gradient sums fewer terms.
  }];
}

def LimitRows : TaskPass<"limit-rows"> {
  let summary = "Lets a fusion skip the rows past its extent, or those routed to no expert";
}

//===-- memory --===//

def Bufferize : ModulePass<"bufferize"> {
  let summary = "Lowers the graph to commands on buffers";
  let description = [{
    Values are computed straight into their state or concatenation, and a fusion overwrites an input
    that dies with it. Equal fusions share a kernel.
  }];
}

def FuseMatmuls : ModulePass<"fuse-matmuls"> {
  let summary = "Wraps a bf16 matmul with the launches that its tensor-core kernel could take in";
  let description = [{
    The launch that reads the result becomes an epilogue. One that makes an operand, which nothing
    else reads, becomes a prologue if it gathers rows or if few tiles would each run it again. The
    commands stay as they are; `assign-libraries` decides whether they may be replaced.
  }];
}

def OverlapCollectives : TaskPass<"overlap-collectives"> {
  let summary = "Delays each wait, so that compute overlaps its collective";
  let description = [{
    Dependent kernels move with it, until a library call or a collective needs the result or the
    channel's next collective has started. So a channel is never idle, and holds the memory of two
    at most. An MoE all-to-all is awaited only when needed.
  }];
}

def Offload : ModulePass<"offload"> {
  let summary = "Offloads optimizer state or saved activations to host memory between uses";
  let description = [{
    A period is a layer's forward or backward pass, or one bucket's update. Its inputs are
    prefetched during the one before, and what it wrote goes back during the next. Master weights go
    too, unless a micro-batch reads them.
  }];
  let options = [Option<"optimizer", "optimizer", "bool", "false", "Offload optimizer state">,
                 Option<"activations", "activations", "bool", "false", "Offload activations">];
}

def PlanMemory : ModulePass<"plan-memory"> {
  let summary = "Gives every buffer and allocation its offset in the arena";
  let description = [{
    Inputs come first, as one block, then buffers. Allocations follow, largest first, each in the
    smallest gap that is free for its lifetime; tasks share that space. Host memory is planned
    alike.
  }];
}

def VerifyMemory : ModulePass<"verify-memory"> {
  let summary = "Checks that no two live buffers overlap";
}

def VerifyStreams : ModulePass<"verify-streams"> {
  let summary = "Checks that streams never race, and that each task gets its own micro-batch";
}
