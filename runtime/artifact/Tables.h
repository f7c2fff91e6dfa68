// Small helpers for the schema's tables.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <numeric>

namespace lfc::schema {

/// Offsets from here on are in a program's host memory, and not in its arena.
constexpr auto hostBase = static_cast<uint64_t>(HostMemory::Base);

constexpr uint64_t elementBytes(ElementType type) {
  return type == ElementType::E4M3 ? 1 : type == ElementType::BF16 ? 2 : 4;
}

inline const Output *findOutput(const Artifact &artifact, std::string_view name) {
  for (const Output *output : *artifact.outputs())
    if (output->name()->string_view() == name)
      return output;
  return nullptr;
}

/// Of a verified input or output.
template <typename Tensor>
uint64_t elementsOf(const Tensor &tensor) {
  return std::accumulate(tensor.shape()->begin(), tensor.shape()->end(), uint64_t{1},
                         std::multiplies());
}

/// A buffer whose root is a copy of this table of the object API.
template <typename Unpacked>
flatbuffers::DetachedBuffer packTable(const Unpacked &table) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(Unpacked::TableType::Pack(builder, &table));
  return builder.Release();
}

inline bool hasFourBits(const Bucket &bucket) {
  return bucket.format() == Format::NF4 || bucket.format() == Format::MXFP4;
}

} // namespace lfc::schema
