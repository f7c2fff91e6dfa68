// Chooses the back end that an artifact's target names.

#pragma once

#include "runtime/device/Device.h"

namespace lfc::runtime {

/// Throws InputError if this machine cannot run the artifact, which must be verified already and
/// must outlive the device, as must the job. All ranks call it together, and if one throws, all do.
/// The caller uploads the artifact's constants.
std::unique_ptr<Device> openDevice(const schema::Artifact &artifact, Job &job);

/// Throws InputError unless this machine alone can hold all of the artifact's ranks.
void checkRoomForAllRanks(const schema::Artifact &artifact);

inline bool isForHost(const schema::Artifact &artifact) {
  return artifact.target()->device() == schema::DeviceKind::Host;
}

} // namespace lfc::runtime
