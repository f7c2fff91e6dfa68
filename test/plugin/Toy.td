// A dialect outside lfc, with an elementwise op and a mixer. No pass knows of either.

include "dialects/graph/Rules.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Toy_Dialect : Dialect {
  let name = "toy";
  let cppNamespace = "::toy";
  let dependentDialects = ["::lfc::graph::GraphDialect"];
}

class Toy_Op<string mnemonic, list<Trait> traits>
    : Op<Toy_Dialect, mnemonic, !listconcat([Pure, SameOperandsAndResultType], traits)> {
  let results = (outs Graph_Reals:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def Toy_SoftsignOp : Toy_Op<"softsign", [
    Graph_ElementwiseRules, Graph_Defines<[Graph_Derivative, Graph_Expansion]>]> {
  let summary = "x / (1 + |x|)";
  let arguments = (ins Graph_F32Tensor:$input);
}

def Toy_RunningSumOp : Toy_Op<"running_sum", [
    Graph_RunsInBf16, Graph_RecomputedWithLayer,
    Graph_Defines<[Graph_Derivative, Graph_ShardingRule, Graph_Cost, Graph_Decode, Graph_Expansion]>]> {
  let summary = "Each token of [batch, sequence, channels] plus all before it, or if `reversed` after it";
  let arguments = (ins Graph_Reals:$input, UnitAttr:$reversed);
}

def Toy_CostlessOp : Toy_Op<"costless", [
    Graph_NoGradient, Graph_ShardsElementwise, Graph_StaysF32, Graph_Recomputed, Graph_Stateless]> {
  let summary = "An op whose author forgot its cost";
  let arguments = (ins Graph_F32Tensor:$input);
}
