// A folder may hold a model's tensors as they were published, or as transformers holds them in
// memory. The artifact says how the two differ.

#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/weights/Safetensors.h"

namespace lfc::runtime {

/// The published name of a loaded model's tensor.
std::string savedName(const schema::Model &model, std::string loaded);

/// The matrices that each fused tensor holds, in order, by its published name.
std::map<std::string, std::vector<std::string>> fusedTensors(const schema::Model &model);

/// A folder's tensors, where those in FP8 or MXFP4 have their scales. Throws InputError.
StoredTensors listWeights(const std::filesystem::path &folder, const std::string &stem = "model");

/// The same under their published names, with a view for each matrix of a fused tensor unless the
/// model is published with those. Throws InputError.
StoredTensors asPublished(const StoredTensors &tensors, const schema::Model &model);

/// Throws InputError unless `TensorReader` reads it.
void checkWeightType(const std::string &name, const StoredTensor &tensor);

} // namespace lfc::runtime
