#include "runtime/device/host/Sharing.h"

#include "runtime/artifact/Mesh.h"
#include "runtime/device/host/Machine.h"
#include "runtime/support/Error.h"
#include "runtime/support/Units.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

namespace lfc::runtime::host {

Neighbours Neighbours::find(const schema::Artifact &artifact, Job &job, uint64_t extraBytes) {
  struct Place {
    std::array<char, 72> hostName;
    cpu_set_t processors;
    uint64_t extraBytes;
  } own = {.extraBytes = extraBytes};
  gethostname(own.hostName.data(), own.hostName.size());
  sched_getaffinity(0, sizeof own.processors, &own.processors);

  Neighbours found;
  std::vector<Place> places = gatherValues(job, own);
  for (int rank = 0; rank < job.size(); ++rank) {
    if (places[rank].hostName != own.hostName)
      continue;
    ++found.count;
    found.extraBytes += static_cast<double>(places[rank].extraBytes);
    found.onSameProcessors += CPU_EQUAL(&places[rank].processors, &own.processors) ? 1 : 0;
    found.add(MeshPoint(artifact, rank).program());
  }
  return found;
}

void Neighbours::add(const schema::Program &program) {
  arenaBytes += program.arena_bytes();
  offloadedBytes += program.host_bytes();
}

void Neighbours::checkOffloadedMemory() const {
  if (auto limit = static_cast<double>(memoryBytes()); offloadedBytes > limit)
    throw InputError(
        "offloading needs {:.2f} GiB of this machine's memory, but only {:.2f} GiB "
        "may be used; compile with less under `offload`, or with more ranks on more hosts",
        offloadedBytes / gibibyte, limit / gibibyte);
}

void Neighbours::checkMemory() const {
  double bytes = arenaBytes + offloadedBytes;
  // The arena speaks for a rank that is alone.
  if (auto limit = static_cast<double>(memoryBytes());
      (count > 1 || offloadedBytes > 0) && bytes > limit)
    throw InputError("the {} ranks on this machine need {:.2f} GiB of memory, but may use only "
                     "{:.2f} GiB; spread them over more hosts with mpirun or srun, or compile with "
                     "a smaller micro_batch_size or with recompute=full",
                     count, bytes / gibibyte, limit / gibibyte);
}

void checkRoomForAllRanks(const schema::Artifact &artifact) {
  // A few may share a core, to try a layout out; a cluster's worth would swamp the machine.
  int most = std::max<int>(64, std::thread::hardware_concurrency());
  Neighbours all = {.count = rankCount(artifact)};
  if (all.count > most)
    throw InputError("the artifact has {} ranks, and lfc-run starts at most {} on this machine; "
                     "start them with mpirun or srun, or compile with a smaller `parallel` layout",
                     all.count, most);
  for (int rank = 0; rank < all.count; ++rank)
    all.add(MeshPoint(artifact, rank).program());
  all.checkMemory();
}

} // namespace lfc::runtime::host
