// What the passes ask of an op. Each op of a model answers all six questions, with its own methods or
// with the traits below; `verify-rules` refuses one that does not. test/plugin adds two ops this way.

#ifndef LFC_GRAPH_RULES
#define LFC_GRAPH_RULES

include "dialects/graph/GraphBase.td"

class Graph_Interface<string name> : OpInterface<name # "OpInterface"> {
  let cppNamespace = "::lfc::graph";
}

def Graph_Derivative : Graph_Interface<"Derivative"> {
  let description = [{ The op's vector-Jacobian product, for `differentiate`. }];
  let methods = [
    InterfaceMethod<"Adds to the gradients of its operands. Some result has a gradient, if it has any",
                    "void", "differentiate", (ins "::lfc::graph::ReverseSweep &":$sweep)>];
}

def Graph_ShardingRule : Graph_Interface<"ShardingRule"> {
  let description = [{ How ranks can share the op, for `propagate-shardings` and `localize`. }];
  let methods = [
    InterfaceMethod<"Maps the dimensions of its operands and results to factors",
                    "void", "populateShardingRule", (ins "::lfc::graph::ShardingRule &":$rule)>,
    InterfaceMethod<[{
        For an op that means something else on a shard. Its types are local already, and its operands
        still have their shardings. Returns what replaces its result, or null if the op stays.
      }], "::mlir::Value", "localize",
      (ins "::lfc::graph::GraphBuilder &":$b, "const ::lfc::graph::DeviceMesh &":$mesh), "",
      "return nullptr;">];
}

def Graph_Precision : Graph_Interface<"Precision"> {
  let description = [{ Which of the op's f32 tensors become bf16, for `apply-precision`. }];
  let methods = [
    InterfaceMethod<"Whether an operand does", "bool", "takesBf16", (ins "::mlir::OpOperand &":$operand)>,
    InterfaceMethod<"Whether a result does", "bool", "givesBf16", (ins "::mlir::OpResult":$result)>,
    InterfaceMethod<"Whether it only moves elements, so that its operands can be rounded for its result",
                    "bool", "commutesWithRounding", (ins), "",
                    "return ConcreteOp::template hasTrait<traits::CommutesWithRounding>();">];
}

def Graph_Recompute : Graph_Interface<"Recompute"> {
  let description = [{ The op's part in activation checkpointing, for `choose-recompute`. }];
  let methods = [
    InterfaceMethod<"Whether its results are saved for the backward pass, and not recomputed",
                    "bool", "isSaved", (ins "::lfc::graph::Checkpointing":$mode)>];
}

def Graph_Cost : Graph_Interface<"Cost"> {
  let description = [{ The op's work, for stage balancing, the planner, the profiler and MFU. }];
  let methods = [InterfaceMethod<"At its present shapes", "::lfc::graph::Cost", "getCost">];
}

def Graph_Decode : Graph_Interface<"Decode"> {
  let description = [{ What the op remembers of earlier tokens, in generating. }];
  let methods = [
    InterfaceMethod<"With any but `None`, its first operand is [batch, sequence, ...]",
                    "::lfc::graph::DecodeKind", "getDecodeKind">,
    InterfaceMethod<"Builds its results from the new tokens and the state, and updates the state",
                    "::llvm::SmallVector<::mlir::Value>", "decode",
                    (ins "::lfc::graph::DecodeState &":$state)>];
}

def Graph_Expansion : Graph_Interface<"Expansion"> {
  let description = [{
    For an op that has no kernel. It stays whole through autodiff, partitioning and activation
    checkpointing, and `expand-composites` then writes it out in other ops.
  }];
  let methods = [
    InterfaceMethod<"Builds one rank's results", "::llvm::SmallVector<::mlir::Value>", "expand",
                    (ins "::lfc::graph::GraphBuilder &":$b, "const ::lfc::graph::DeviceMesh &":$mesh)>];
}

def Graph_LibraryCall : OpInterface<"LibraryCall"> {
  let cppNamespace = "::lfc::graph";
  let description = [{ An op that is no primitive: a command of its own, on operands in memory. }];
  let methods = [
    InterfaceMethod<"The operands whose memory the results take over, one each: by default any `init`",
                    "::llvm::MutableArrayRef<::mlir::OpOperand>", "getOverwritten", (ins), "", [{
      if constexpr (requires(ConcreteOp op) { op.getInitMutable(); })
        return $_op.getInitMutable();
      return {};
    }]>,
    InterfaceMethod<"Whether operands and results may have no gaps between their rows",
                    "bool", "needsDenseMemory", (ins), "",
                    "return ConcreteOp::template hasTrait<traits::DenseMemory>();">];
}

// The op defines the methods of these interfaces itself.
class Graph_Defines<list<OpInterface> interfaces>
    : TraitList<!foreach(each, interfaces, DeclareOpInterfaceMethods<each>)>;
defvar Graph_DefinesLocalForm = DeclareOpInterfaceMethods<Graph_ShardingRule, ["localize"]>;
// A second base class, for an op whose local form only remembers how one operand was sharded.
class Graph_BlockOf<string operand> {
  code extraClassDefinition = [{
    ::mlir::Value $cppClass::localize(GraphBuilder &, const DeviceMesh &mesh) {
      mesh.rememberSharding(*this, get}] # operand # [{());
      return nullptr;
    }
  }];
}

//===-- Rules that classes of ops share; Rules.h has their methods --===//

class Graph_Trait<string name> : NativeOpTrait<name> {
  let cppNamespace = "::lfc::graph::traits";
}
class Graph_SharedRule<OpInterface rule, string name> : TraitList<[rule, Graph_Trait<name>]>;

def Graph_NoGradient : Graph_SharedRule<Graph_Derivative, "NoGradient">;
def Graph_ShardsElementwise : Graph_SharedRule<Graph_ShardingRule, "ShardsElementwise">;
def Graph_StaysF32 : Graph_SharedRule<Graph_Precision, "StaysF32">;
def Graph_RunsInBf16 : Graph_SharedRule<Graph_Precision, "RunsInBf16">;
def Graph_Recomputed : Graph_SharedRule<Graph_Recompute, "Recomputed">;
def Graph_Saved : Graph_SharedRule<Graph_Recompute, "Saved">;
def Graph_RecomputedWithLayer : Graph_SharedRule<Graph_Recompute, "RecomputedWithLayer">;
def Graph_NoFlops : Graph_SharedRule<Graph_Cost, "NoFlops">;
def Graph_Stateless : Graph_SharedRule<Graph_Decode, "Stateless">;

// An op that fuses with its neighbours, and mixes no tokens.
def Graph_Cheap : TraitList<[Graph_Recomputed, Graph_NoFlops, Graph_Stateless]>;
// All that an elementwise op needs, but for its derivative.
def Graph_ElementwiseRules : TraitList<[Elementwise, Graph_ShardsElementwise, Graph_StaysF32, Graph_Cheap]>;

// Its operand is what this rank had of its result.
def Graph_Collective : Graph_Trait<"Collective">;
// These answer the methods of their names with yes.
def Graph_CommutesWithRounding : Graph_Trait<"CommutesWithRounding">;
def Graph_DenseMemory : Graph_Trait<"DenseMemory">;
def Graph_DenseCall : TraitList<[Graph_LibraryCall, Graph_DenseMemory]>;

#endif
