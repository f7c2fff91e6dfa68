include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Simt_Dialect : Dialect {
  let name = "simt";
  let cppNamespace = "::lfc::simt";
  let summary = "Tensor-core instructions and the copies that feed them, as one thread issues them";
  let description = [{
    Each back end has a form of these ops, and the emulator runs them. A word is an i32 that holds
    two bf16, the first in its low half. Memory is a flat memref and an index into it. All lanes of
    a warp issue an op together, but for those that have a `condition`. To a matmul that is `fp8`,
    each bf16 of its operands is a pair of E4M3, neighbours along k.
  }];
}

class Simt_Op<string mnemonic, list<Trait> traits = []> : Op<Simt_Dialect, mnemonic, traits>;
def Simt_Array : MemRefRankOf<[AnyType], [1]>;

def Simt_PackOp : Simt_Op<"pack", [Pure]> {
  let arguments = (ins BF16:$low, BF16:$high);
  let results = (outs I32:$word);
}

def Simt_MmaOp : Simt_Op<"mma", [AttrSizedOperandSegments]> {
  let summary = "The target's `mma`, on a lane's parts of its fragments";
  let arguments = (ins Variadic<I32>:$a, Variadic<I32>:$b, Variadic<F32>:$c, UnitAttr:$fp8);
  let results = (outs Variadic<F32>:$d);
}

def Simt_LdmatrixOp : Simt_Op<"ldmatrix"> {
  let summary = "Loads a fragment of 8 x 8 for each word; lanes 8 i to 8 i + 7 name the i-th's rows";
  let arguments = (ins Simt_Array:$array, Index:$index, BoolAttr:$transposed);
  let results = (outs Variadic<I32>:$words);
}

//===-- cp.async --===//

def Simt_CopyAsyncOp : Simt_Op<"copy_async"> {
  let summary = "Starts to copy 16 bytes to shared memory, or unless `valid` to write zeros there";
  let arguments = (ins Simt_Array:$source, Index:$source_index, Simt_Array:$target,
                       Index:$target_index, I1:$valid);
}

def Simt_CommitCopiesOp : Simt_Op<"commit_copies"> {
  let summary = "Closes a group of this thread's copies";
}

def Simt_WaitCopiesOp : Simt_Op<"wait_copies"> {
  let summary = "Waits for all but this thread's last `pending` groups";
  let arguments = (ins I64Attr:$pending);
}

//===-- wgmma --===//

def Simt_WgmmaOp : Simt_Op<"wgmma", [AttrSizedOperandSegments]> {
  let summary = "Starts a warpgroup's d = c + a x b, in steps of 16 along k";
  let description = [{
    With no `c` it starts from zeros, as it does if it `overwrites` c's registers. a is four words for each step, or like b an array in shared
    memory and a start in it. Such an operand has `steps`, each one's further index, and a `layout`:
    its panels' columns, their elements, and whether k runs along its rows. `commits` closes a group.
  }];
  let arguments = (ins Variadic<F32>:$c, Variadic<I32>:$a_words, Optional<Simt_Array>:$a,
                       Optional<Index>:$a_start, Simt_Array:$b, Index:$b_start,
                       DenseI64ArrayAttr:$a_steps, DenseI64ArrayAttr:$a_layout,
                       DenseI64ArrayAttr:$b_steps, DenseI64ArrayAttr:$b_layout, BoolAttr:$commits,
                       UnitAttr:$fp8, UnitAttr:$overwrites);
  let results = (outs Variadic<F32>:$d);
}

def Simt_WaitWgmmaOp : Simt_Op<"wait_wgmma"> {
  let summary = "Waits for all but the last `pending` groups, and passes on sums that they write";
  let arguments = (ins Variadic<F32>:$sums, I64Attr:$pending);
  let results = (outs Variadic<F32>:$finished);
}

def Simt_FenceOp : Simt_Op<"fence"> {
  let summary = "Orders this thread's accesses to shared memory before later wgmma and TMA";
}

//===-- TMA --===//

def Simt_TmaLoadOp : Simt_Op<"tma_load"> {
  let summary = "Starts to copy a box of a kernel's argument to one swizzled panel";
  let description = [{
    Dimensions come outermost first, and strides are in elements. The mbarrier counts the bytes.
  }];
  let arguments = (ins Simt_Array:$source, Simt_Array:$target, Index:$target_index,
                       Simt_Array:$barriers, Index:$barrier, I1:$condition,
                       Variadic<I32>:$coordinates, DenseI64ArrayAttr:$sizes,
                       DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$box);
}

class Simt_BarrierOp<string mnemonic, dag own> : Simt_Op<"mbarrier_" # mnemonic> {
  let arguments = !con((ins Simt_Array:$barriers, Index:$barrier), own);
}

def Simt_BarrierInitOp : Simt_BarrierOp<"init", (ins I1:$condition)> {
  let summary = "Makes an mbarrier for one arrival a phase";
}
def Simt_BarrierExpectOp : Simt_BarrierOp<"expect", (ins I1:$condition, I64Attr:$bytes)> {
  let summary = "Arrives, so that the phase ends when so many bytes have landed";
}
def Simt_BarrierWaitOp : Simt_BarrierOp<"wait", (ins I32:$parity)> {
  let summary = "Waits for the end of the phase with this parity";
}
def Simt_BarrierEndOp : Simt_BarrierOp<"end", (ins I1:$condition)> {
  let summary = "Frees an mbarrier's memory for other uses";
}
