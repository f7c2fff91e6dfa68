#ifndef LFC_DIST_BASE
#define LFC_DIST_BASE

include "dialects/graph/Common.td"

def Dist_Dialect : Dialect {
  let name = "dist";
  let cppNamespace = "::lfc::dist";
  let summary = "How a graph is shared among ranks, and what they exchange";
  let description = [{
    A graph is *global* at first: its shapes are those of one imaginary device, and the attribute
    `dist.shardings` of an op says how each result is shared. Once it is *local*, its shapes are
    those of one rank, and all that is left of the sharing is collectives and slices.

    A local op such as attention or the loss head, whose exchanges are still to be written out,
    keeps an operand's sharding in `dist.block_of`. A task on a micro-batch has its
    pipeline stage in `dist.stage`, and in `dist.parts` which of F, I and W it does. It may also do
    `dist.second_parts` of `dist.second_stage`, for the micro-batch `dist.lead` after its own.
  }];
  let dependentDialects = ["::lfc::graph::GraphDialect"];
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
}

def Dist_CollectiveKind : Lfc_Enum<Dist_Dialect, "CollectiveKind", "what a collective does",
    ["AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Permute", "ToExperts", "FromExperts",
     "ToOwners", "FromOwners"]>;

def Dist_ShardingAttr : AttrDef<Dist_Dialect, "Sharding"> {
  let mnemonic = "sharding";
  let summary = "The mesh axes that cut each dimension, and those over which it is an unfinished sum";
  let description = [{
    A dimension's first axis cuts it, and each further one cuts the parts. Where an axis is
    `unreduced`, the tensor is the sum of what the ranks along it hold. Along all other axes they
    hold copies.

    ```mlir
    #dist.sharding<[["dp"], ["cp", "tp"], []]>
    #dist.sharding<[["dp"], ["cp"], []] unreduced ["tp"]>
    ```
  }];
  let parameters = (ins "::mlir::ArrayAttr":$dimensions,
                        OptionalParameter<"::mlir::ArrayAttr">:$unreduced);
  let assemblyFormat = "`<` $dimensions (`unreduced` $unreduced^)? `>`";
  let genVerifyDecl = 1;
}

def Dist_ChannelAttr : AttrDef<Dist_Dialect, "Channel"> {
  let mnemonic = "channel";
  let summary = "Ranks that communicate, on a stream of their own";
  let description = [{
    Its `members` are on the listed pipeline `ranks`, or on one if none is listed, and otherwise
    differ only on `axes`. Channels that differ in what they `carry` do not wait for each other.
  }];
  let parameters = (ins "::mlir::StringAttr":$carries, "::mlir::ArrayAttr":$axes,
                        "int64_t":$members,
                        OptionalArrayRefParameter<"int64_t">:$ranks);
  let assemblyFormat = "`<` $carries `over` $axes `of` $members (`between` $ranks^)? `>`";
}

def Dist_RunAttr : AttrDef<Dist_Dialect, "Run"> {
  let mnemonic = "run";
  let summary = "Elements of a sharded bucket that one member of a channel is to have whole";
  let description = [{
    Each member's shard of the bucket is the `shard_length` elements from `shard_offset` on. The
    run is `count` elements from `start` on, of all shards one after another. Its `owner` has part
    p of it at `place` + p x `stride`.
  }];
  let parameters = (ins "int64_t":$shard_offset, "int64_t":$shard_length, "int64_t":$start,
                        "int64_t":$count, "int64_t":$owner, "int64_t":$place, "int64_t":$stride);
  let assemblyFormat = [{
    `<` $count `from` $start `of` `[` $shard_offset `,` $shard_length `]`
    `to` $owner `at` $place `by` $stride `>`
  }];
}

def Dist_OwnershipAttr : AttrDef<Dist_Dialect, "Ownership"> {
  let mnemonic = "ownership";
  let summary = "Which runs go to which members of a channel";
  let description = [{
    The members are numbered in row-major order over replicas, `parts` and `shards`. Each part has
    buckets of its own, and an owner deals with its own replica alone.
  }];
  let parameters = (ins "int64_t":$parts, "int64_t":$shards, ArrayRefParameter<"RunAttr">:$runs);
  let assemblyFormat = "`<` $parts `,` $shards `,` `[` $runs `]` `>`";
}

#endif
