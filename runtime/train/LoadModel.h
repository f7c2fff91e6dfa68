// Puts a model's weights on the devices. All ranks call these together, and share their InputError.
// With no stepper they only check. None of them refreshes.

#pragma once

#include "runtime/step/Stepper.h"
#include "runtime/weights/TensorTable.h"

namespace lfc::runtime {

bool hasModelWeights(const fs::path &folder, Job &job);

/// Checks the files' headers alone.
void checkModelFolder(const schema::Artifact &artifact, const fs::path &folder, Job &job);

/// Draws what the folder cannot give, which is adapters and new tensors, and loads the rest. With
/// no folder, it draws all. Returns `random`, or the fingerprint of what it loaded.
std::string loadModel(const schema::Artifact &artifact, const std::optional<fs::path> &folder,
                      Stepper *stepper, Job &job, SpareTensors *kept = nullptr);

/// Loads a PEFT folder, and returns its fingerprint. `key` is the recipe's, for messages.
std::string loadAdapter(const schema::Artifact &artifact, const char *key, const fs::path &folder,
                        Stepper *stepper, Job &job);

/// Fills the artifact's `reference` from a folder that its trained tensors would load from, and
/// returns the fingerprint. Under LoRA it follows `loadModel`.
std::string loadReference(const schema::Artifact &artifact, const fs::path &folder,
                          Stepper *stepper, Job &job);

/// Whether a PEFT folder has a tensor of this name.
bool adapterHolds(const fs::path &folder, const std::string &name, Job &job);

/// For one rank alone: checks a PEFT folder's config.
void checkAdapter(const schema::Adapter &compiled, const char *key, const fs::path &folder);

std::string hexadecimal(uint64_t fingerprint);

} // namespace lfc::runtime
