#ifndef LFC_GRAPH_BASE
#define LFC_GRAPH_BASE

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Graph_Dialect : Dialect {
  let name = "graph";
  let cppNamespace = "::lfc::graph";
  let summary = "A model, its gradient and its update, as values on one imaginary device";
  let description = [{
    Values are statically shaped tensors of f32, bf16, i32 or i1. Elementwise arithmetic is
    upstream's `arith` and `math` on those tensors, and a splat `arith.constant` is a literal.
    Each `func.func` is a task: it takes and returns nothing, and reads and writes states.

    Any op may carry two attributes. `graph.layer` numbers the transformer layer that it belongs
    to. `graph.phase` is `recompute`, `input_gradient` or `weight_gradient`; an op without it is
    part of the forward pass.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::func::FuncDialect",
                           "::mlir::math::MathDialect"];
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
}

class Graph_Op<string mnemonic, list<Trait> traits = []> : Op<Graph_Dialect, mnemonic, traits>;

def Graph_Tensor : StaticShapeTensorOf<[F32, BF16, I32, I1]>;
def Graph_Reals : StaticShapeTensorOf<[F32, BF16]>;
def Graph_Singles : StaticShapeTensorOf<[F32]>;
def Graph_Integers : StaticShapeTensorOf<[I32]>;
// A signless count whose accessor returns int64_t, as shapes do.
def Graph_Count : ConfinedAttr<I64Attr, [IntNonNegative]> {
  let returnType = "int64_t";
  let convertFromStorage = "$_self.getInt()";
}

class Graph_Enum<string name, string summary, list<I32EnumAttrCase> cases>
    : I32EnumAttr<name, summary, cases> {
  let cppNamespace = "::lfc::graph";
}

def Graph_InputKind : Graph_Enum<"InputKind", "what the host supplies", [
  I32EnumAttrCase<"Tokens", 0, "tokens">,
  I32EnumAttrCase<"Targets", 1, "targets">,
  I32EnumAttrCase<"Random", 2, "random">,
  I32EnumAttrCase<"TargetCount", 3, "target_count">,
  I32EnumAttrCase<"LearningRate", 4, "learning_rate">,
  I32EnumAttrCase<"Beta1", 5, "beta1">,
  I32EnumAttrCase<"Beta2", 6, "beta2">,
  I32EnumAttrCase<"Epsilon", 7, "epsilon">,
  I32EnumAttrCase<"WeightDecay", 8, "weight_decay">,
  I32EnumAttrCase<"ClipGradNorm", 9, "clip_grad_norm">,
  I32EnumAttrCase<"BiasCorrection1", 10, "bias_correction1">,
  I32EnumAttrCase<"BiasCorrection2", 11, "bias_correction2">]>;

def Graph_OutputKind : Graph_Enum<"OutputKind", "what the host reads back", [
  I32EnumAttrCase<"LossSum", 0, "loss_sum">,
  I32EnumAttrCase<"GradNorm", 1, "grad_norm">]>;

def Graph_MemoryKind : Graph_Enum<"MemoryKind", "what memory is spent on", [
  I32EnumAttrCase<"Weights", 0, "weights">,
  I32EnumAttrCase<"Gradients", 1, "gradients">,
  I32EnumAttrCase<"Optimizer", 2, "optimizer">,
  I32EnumAttrCase<"Activations", 3, "activations">,
  I32EnumAttrCase<"Workspace", 4, "workspace">,
  I32EnumAttrCase<"Other", 5, "other">]>;

def Graph_ReduceKind : Graph_Enum<"ReduceKind", "how a reduction combines elements", [
  I32EnumAttrCase<"Sum", 0, "sum">,
  I32EnumAttrCase<"Max", 1, "max">]>;

class Graph_Attr<string name, string attrMnemonic> : AttrDef<Graph_Dialect, name> {
  let mnemonic = attrMnemonic;
  let assemblyFormat = "`<` struct(params) `>`";
}

def Graph_SegmentAttr : Graph_Attr<"Segment", "segment"> {
  let summary = "A checkpoint's named tensor, as a dense run of a parameter's compute form";
  let description = [{
    `offset` counts elements. Fresh weights are normal with this `mean` and `deviation`, but for
    `zero_row`, which starts at zero. `aliases` are a tied tensor's other names.
  }];
  let parameters = (ins "::mlir::StringAttr":$name, "::mlir::DenseI64ArrayAttr":$shape,
                        DefaultValuedParameter<"int64_t", "0">:$offset,
                        "::mlir::FloatAttr":$mean, "::mlir::FloatAttr":$deviation,
                        DefaultValuedParameter<"int64_t", "-1">:$zero_row,
                        OptionalParameter<"::mlir::ArrayAttr">:$aliases);
  let extraClassDeclaration = [{
    int64_t getNumElements() const;
    SegmentAttr withOffset(int64_t offset) const;
  }];
}

def Graph_AttentionAttr : Graph_Attr<"Attention", "attention"> {
  let summary = "The scale, mask and dropout of an attention";
  let description = [{
    With `causal`, query i sees key j only if j <= i; with a `window`, only if i - j < window too.
  }];
  let parameters = (ins "::mlir::FloatAttr":$scale,
                        DefaultValuedParameter<"bool", "true">:$causal,
                        DefaultValuedParameter<"int64_t", "0">:$window,
                        OptionalParameter<"::mlir::FloatAttr">:$dropout);
  let genVerifyDecl = 1;
}

#endif
