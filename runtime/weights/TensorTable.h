// The named tensors that move between safetensors files and the ranks' arenas.
//
// Each such move returns the tensors' fingerprint: the sum, modulo 2^64, of each tensor's XXH3-64
// over its f32 values, seeded with the XXH3-64 of its name. It does not depend on the tensors'
// order, on the layout, on the files, or on the type that they are stored in.

#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/options/PackedState.h"
#include "runtime/weights/ExpertStacks.h"
#include "runtime/weights/Safetensors.h"

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lfc::runtime {

/// Values pass through buffers of this many, however large a tensor is.
constexpr uint64_t defaultPieceElements = 1 << 20;

/// A weight that the program does not use. One rank keeps it, in the host's memory, and writes it
/// to each checkpoint: the file that it came from need not last.
struct SpareTensor {
  std::string name;
  Shape shape;
  int keeper = 0;
  std::vector<float> values; ///< on that rank alone
};

using SpareTensors = std::vector<SpareTensor>;

/// The tensors that one set of files holds, and what else such files may look like.
struct TensorTable {
  struct Entry {
    std::string name;
    Shape shape;
    /// It is shared among the ranks as this is.
    const schema::Parameter *parameter = nullptr;
    uint64_t shardOffset = 0; ///< in the arena
    std::vector<std::string> aliases;
    const SpareTensor *spare = nullptr; ///< in the place of a parameter

    /// The shard is f32, unless it is bf16, perhaps with corrections in the words at this offset,
    /// or is words of which the tensor has a field.
    bool isBf16 = false;
    std::optional<uint64_t> corrections;
    const PackedField *field = nullptr;

    /// Files may hold it as one of a stack's matrices. Those are neighbours in the table.
    std::shared_ptr<const ExpertStack> stack;
    int64_t placeInStack = 0;

    /// If not 0, its values are whole numbers below this.
    uint64_t indexBound() const { return parameter ? parameter->index_bound() : 0; }
    /// The files' tensor that holds it, and whether it is the first or last entry in that.
    NamedShape inFiles() const;
    bool beginsTensor() const { return placeInStack == 0; }
    bool endsTensor() const { return !stack || placeInStack + 1 == std::ssize(stack->matrices); }
  };

  const schema::Artifact *artifact = nullptr;
  std::string stem; ///< of the files' names
  std::vector<Entry> entries;
  std::string optionalPrefix;
  std::vector<std::string> ignoredSuffixes;
  /// A tensor under one of these counts in the fingerprint, even if it is ignored otherwise.
  std::vector<std::string> sparePrefixes;

  /// What to check, if files do not match the table.
  std::string advice = "check that config.json and model_overrides describe them";
  bool needsOneFile = false;
  /// For the stem `model`: whose tensors they are.
  const schema::Model *model = nullptr;

  uint64_t elementCount() const;
  /// For saving. The tensors must outlive the table.
  void add(const SpareTensors &spare);
};

/// Whether the program trains a layer for multi-token prediction.
bool trainsPrediction(const schema::Artifact &artifact);

/// What PEFT puts before each name in an adapter's file.
constexpr std::string_view adapterPrefix = "base_model.model.";

/// What a checkpoint holds: all weights, or with an adapter all but the base.
TensorTable masterWeights(const schema::Artifact &artifact);
/// What the model's own folder holds: no adapter, and nothing that the task adds.
TensorTable modelWeights(const schema::Artifact &artifact);
/// The frozen copies of those that train, to be read from the same files.
TensorTable referenceWeights(const schema::Artifact &artifact);
TensorTable teacherWeights(const schema::Artifact &artifact);
/// Whether the task adds this parameter to the model.
bool isNewTensor(const schema::Artifact &artifact, const schema::Parameter &parameter);
/// Those of them that an optimizer trains unless they are frozen: all but routers' correction
/// biases.
TensorTable trainedWeights(const schema::Artifact &artifact);
/// Each is named PARAMETER.STATE, where a state is such as `exp_avg`.
TensorTable optimizerState(const schema::Artifact &artifact);

/// Gives each of `takers` a run of neighbours, all about equal in size. Returns each one's taker.
std::vector<int> shareOut(std::span<const uint64_t> sizes, int takers);

bool allFinite(std::span<const float> values);

} // namespace lfc::runtime
