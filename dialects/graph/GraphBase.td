#ifndef LFC_GRAPH_BASE
#define LFC_GRAPH_BASE

include "dialects/graph/Common.td"

def Graph_Dialect : Dialect {
  let name = "graph";
  let cppNamespace = "::lfc::graph";
  let summary = "A model, its gradient and its update, as values on one imaginary device";
  let description = [{
    Values are statically shaped tensors of f32, bf16, FP8, i32 or i1. Elementwise arithmetic is
    upstream's `arith` and `math` on those tensors, and a splat `arith.constant` is a literal.
    Each `func.func` is a task: it takes and returns nothing, and reads and writes states.

    Any op may carry two attributes. `graph.layer` numbers the transformer layer that it belongs
    to. `graph.phase` is `recompute`, `input_gradient` or `weight_gradient`; an op without it is
    part of the forward pass. An op with a `graph.extent` need compute only that extent's rows, and
    a task's `graph.batch` says how its micro-batch is laid out.

    An op of a model gives the passes its rules through the interfaces of `Rules.td`.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::func::FuncDialect",
                           "::mlir::math::MathDialect"];
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
}

class Graph_Op<string mnemonic, list<Trait> traits = []> : Lfc_Op<Graph_Dialect, mnemonic, traits>;

def Graph_Tensor : StaticShapeTensorOf<[F32, BF16, F8E4M3FN, I32, I1]>;
def Graph_Factors : StaticShapeTensorOf<[F32, BF16, F8E4M3FN]>;
def Graph_Reals : StaticShapeTensorOf<[F32, BF16]>;
def Graph_F32Tensor : StaticShapeTensorOf<[F32]>;
def Graph_Integers : StaticShapeTensorOf<[I32]>;
// A signless count whose accessor returns int64_t, as shapes do.
def Graph_Count : ConfinedAttr<I64Attr, [IntNonNegative]> {
  let returnType = "int64_t";
  let convertFromStorage = "$_self.getInt()";
}

class Graph_CompositeOp<string mnemonic, list<Trait> traits> : Graph_Op<mnemonic, [Pure] # traits> {
  let results = (outs Graph_Reals:$result);
  let hasVerifier = 1;
}

def Graph_MemoryKind : Lfc_Enum<Graph_Dialect, "MemoryKind", "what memory is spent on",
    ["Weights", "Gradients", "Optimizer", "Activations", "Workspace", "Communication", "Other",
     "Cache"]>;

def Graph_ReduceKind : Lfc_Enum<Graph_Dialect, "ReduceKind", "how a reduction combines elements",
    ["Sum", "Max"]>;

def Graph_Activation : Lfc_Enum<Graph_Dialect, "Activation", "an MLP's nonlinearity",
    ["Silu", "Gelu", "TanhGelu", "QuickGelu", "Relu", "SquaredRelu", "Sigmoid"]>;

def Graph_Scaling : Lfc_Enum<Graph_Dialect, "Scaling", "which of an FP8 matrix's elements share a scale",
    ["Tensor", "Lines", "Squares"]>;

def Graph_Optimizer : Lfc_Enum<Graph_Dialect, "Optimizer", "what updates a parameter",
    ["AdamW", "Muon", "Frozen", "Local"], "">;

def Graph_StorageKind : Lfc_Enum<Graph_Dialect, "StorageKind", "how a parameter is stored",
    ["Masters", "Base", "Nf4", "Mxfp4"]>;

def Graph_Distribution : Lfc_Enum<Graph_Dialect, "Distribution", "of initial weights, if not normal",
    ["Uniform", "LogCounts", "Steps", "LogOfUniform", "Indices"]>;

class Graph_Attr<string name, string attrMnemonic> : AttrDef<Graph_Dialect, name> {
  let mnemonic = attrMnemonic;
  let assemblyFormat = "`<` struct(params) `>`";
}

def Graph_CutAttr : Graph_Attr<"Cut", "cut"> {
  let summary = "How one dimension of a named tensor is shared among ranks";
  let description = [{
    The dimension consists of `runs`, and a rank holds the k-th of the `blocks` of each, where k is
    its row-major position over the mesh's `axes`. A block may reach past its run, into padding.
  }];
  let parameters = (ins "int64_t":$dimension, "::mlir::DenseI64ArrayAttr":$axes,
                        "::mlir::DenseI64ArrayAttr":$runs, "::mlir::DenseI64ArrayAttr":$blocks);
}

def Graph_ShareAttr : Graph_Attr<"Share", "share"> {
  let summary = "One of `count` equal shares of a dimension, chosen by a rank's k-th coordinate";
  let description = [{
    With `zigzag`, there are twice as many pieces, and share i has the i-th from either end.
  }];
  let parameters = (ins "int64_t":$dimension, "int64_t":$coordinate, "int64_t":$count,
                        DefaultValuedParameter<"bool", "false">:$zigzag);
}

def Graph_DrawAttr : Graph_Attr<"Draw", "draw"> {
  let summary = "Initial weights that are not normal";
  let description = [{
    | `distribution` | `bounds` | Each weight |
    |---|---|---|
    | `uniform` | low, high | is uniform between them |
    | `log_counts` | | is log(i + 1) in row i |
    | `steps` | low, high, floor | has a softplus that is log-uniform, and then raised to the floor |
    | `log_of_uniform` | low, high | is the logarithm of a number that is uniform between them |
    | `indices` | count | is a whole number below it. Any other is refused in a file, and checkpoints hold them as I64 |
  }];
  let parameters = (ins EnumParameter<Graph_Distribution>:$distribution, "::mlir::DenseF32ArrayAttr":$bounds);
  let genVerifyDecl = 1;
}

def Graph_SegmentAttr : Graph_Attr<"Segment", "segment"> {
  let summary = "A checkpoint's named tensor, as a dense run of a parameter's compute form";
  let description = [{
    `offset` counts elements. Initial weights are normal with this `mean` and `deviation`, or as `draw`
    says, but for `zero_row`, which starts at zero. `aliases` are a tied tensor's other names. With
    `cuts`, the run is a rank's part of the tensor, in that rank's part of the compute form.

    A segment that stacks experts is no tensor of a checkpoint. It names its `matrices` instead,
    which are its last two dimensions, in row-major order.
  }];
  let parameters = (ins "::mlir::StringAttr":$name, "::mlir::DenseI64ArrayAttr":$shape,
                        DefaultValuedParameter<"int64_t", "0">:$offset,
                        "::mlir::FloatAttr":$mean, "::mlir::FloatAttr":$deviation,
                        DefaultValuedParameter<"int64_t", "-1">:$zero_row,
                        OptionalParameter<"::mlir::ArrayAttr">:$aliases,
                        OptionalParameter<"::mlir::ArrayAttr">:$cuts,
                        OptionalParameter<"::mlir::ArrayAttr">:$matrices,
                        OptionalParameter<"::lfc::graph::DrawAttr">:$draw);
  let extraClassDeclaration = [{
    /// Of the run: a rank's part, padding included.
    int64_t getNumElements() const;
    SegmentAttr withOffset(int64_t offset) const;
    SegmentAttr withCuts(::mlir::ArrayAttr cuts) const;
    ::llvm::SmallVector<CutAttr> getCutList() const;
    /// The checkpoint's tensors: the segment itself, or each of its matrices. Where ranks share
    /// the experts, each has an equal run of these, at the same offsets.
    ::llvm::SmallVector<SegmentAttr, 1> getNamedTensors() const;
    /// That cut of the experts, or null.
    CutAttr getExpertCut() const;
  }];
}

def Graph_StorageKindParameter : EnumParameter<Graph_StorageKind> {
  let defaultValue = "::lfc::graph::StorageKind::Masters";
}

def Graph_TrainingAttr : Graph_Attr<"Training", "training"> {
  let summary = "How a parameter is trained, where that is not by plain AdamW";
  let description = [{
    `lr_scale` multiplies the learning rate. `weight_decay` takes the place of the run's, which
    applies to matrices alone. Parameters of different `color` never share a group.

    A `local` parameter takes no gradient: what is accumulated for it is a change, and `lr_scale` is
    that change's whole rate. A frozen one that is kept as a `base` has no master and is in no
    checkpoint. It is stored in the type that the tasks read, or as `nf4` or `mxfp4`. A base's `color`
    names its owner, if that is another model than the trained one: a `teacher` or a `reference`.
  }];
  let parameters = (ins EnumParameter<Graph_Optimizer>:$optimizer,
                        OptionalParameter<"::mlir::FloatAttr">:$lr_scale,
                        OptionalParameter<"::mlir::FloatAttr">:$weight_decay,
                        OptionalParameter<"::mlir::StringAttr">:$color,
                        Graph_StorageKindParameter:$storage_kind);
}

def Graph_BatchAttr : Graph_Attr<"Batch", "batch"> {
  let summary = "How a task's micro-batch is laid out";
  let description = [{
    A sequence has up to `sequence` tokens. With `slots`, each data-parallel rank has a batch of one,
    in which up to that many sequences lie end to end. With `counted` it has a batch of one too, and
    the host says how many of its tokens are real.

    A task that `generates` takes each sequence's next tokens, and keeps what later ones need of them.
  }];
  let parameters = (ins "int64_t":$sequence, DefaultValuedParameter<"int64_t", "0">:$slots,
                        DefaultValuedParameter<"bool", "false">:$counted,
                        DefaultValuedParameter<"bool", "false">:$generates);
}

def Graph_ExtentAttr : Graph_Attr<"Extent", "extent"> {
  let summary = "How much of a tensor's leading part a micro-batch fills";
  let description = [{
    For each micro-batch the host gives a count n under the `name`, such as that of its tokens. The
    extent is then ceil(n / `unit`) - `first`, held between 0 and `size`. A tensor that follows it
    consists of `size` equal runs in row-major order, and only that many of them matter.
  }];
  let parameters = (ins "::mlir::StringAttr":$name, "int64_t":$size,
                        DefaultValuedParameter<"int64_t", "1">:$unit,
                        DefaultValuedParameter<"int64_t", "0">:$first,
                        DefaultValuedParameter<"bool", "false">:$second);
  let genVerifyDecl = 1;
}

def Graph_AttentionAttr : Graph_Attr<"Attention", "attention"> {
  let summary = "The scale, mask and dropout of an attention";
  let description = [{
    With `causal`, query i sees key j only if j <= i; with a `window`, only if i - j < window too.
    With a `chunk`, a sample is cut into chunks of so many tokens, and a query sees only its own.
    A `softcap` c turns a scaled score s into c x tanh(s / c). With `alibi` a score then loses
    i - j times its head's slope, which `Attention` in Artifact.fbs defines.
    A block of a larger attention has that one's `whole_heads` and `whole_length`.
    Where several sequences lie end to end, none is longer than `longest`.
    Only with `gaps` may the spans have a shared prompt's gaps.
    With `shares_lse`, other ops read or make lse, so no library may lay it out in its own way.
  }];
  let parameters = (ins "::mlir::FloatAttr":$scale,
                        DefaultValuedParameter<"bool", "true">:$causal,
                        DefaultValuedParameter<"int64_t", "0">:$window,
                        OptionalParameter<"::mlir::FloatAttr">:$dropout,
                        DefaultValuedParameter<"int64_t", "0">:$whole_heads,
                        DefaultValuedParameter<"int64_t", "0">:$whole_length,
                        OptionalParameter<"::mlir::FloatAttr">:$softcap,
                        DefaultValuedParameter<"bool", "false">:$alibi,
                        DefaultValuedParameter<"int64_t", "0">:$longest,
                        DefaultValuedParameter<"int64_t", "0">:$chunk,
                        DefaultValuedParameter<"bool", "false">:$gaps,
                        DefaultValuedParameter<"bool", "false">:$shares_lse);
  let extraClassDeclaration = [{
    /// The parameters by name, to make an attribute of a few, or from another.
    struct Fields {
      ::mlir::FloatAttr scale;
      bool causal = true;
      int64_t window = 0;
      ::mlir::FloatAttr dropout;
      int64_t wholeHeads = 0, wholeLength = 0;
      ::mlir::FloatAttr softcap;
      bool alibi = false;
      int64_t longest = 0, chunk = 0;
      bool gaps = false, sharesLse = false;
    };
    Fields getFields() const;
    static AttentionAttr get(const Fields &fields);
  }];
  let genVerifyDecl = 1;
}

def Graph_HeadAttr : Graph_Attr<"Head", "head"> {
  let summary = "What a head does beyond hidden x weight^T + bias";
  let description = [{
    With `unit_rows`, each row of the weight is taken at unit length. A `softcap` c turns a logit x
    into c x tanh(x / c).
  }];
  let parameters = (ins DefaultValuedParameter<"bool", "false">:$unit_rows,
                        OptionalParameter<"::mlir::FloatAttr">:$softcap);
}

#endif
