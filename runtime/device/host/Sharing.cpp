#include "runtime/device/host/Sharing.h"

#include "runtime/device/host/Machine.h"
#include "runtime/ranks/Mesh.h"
#include "runtime/support/Error.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

namespace lfc::runtime::host {

Neighbours Neighbours::find(const schema::Artifact &artifact, Job &job) {
  struct Place {
    std::array<char, 72> hostName;
    cpu_set_t processors;
  } own = {};
  gethostname(own.hostName.data(), own.hostName.size());
  sched_getaffinity(0, sizeof own.processors, &own.processors);

  Neighbours found;
  std::vector<Place> places = gatherValues(job, own);
  for (int rank = 0; rank < job.size(); ++rank) {
    if (places[rank].hostName != own.hostName)
      continue;
    ++found.count;
    found.onSameProcessors += CPU_EQUAL(&places[rank].processors, &own.processors) ? 1 : 0;
    found.arenaBytes += MeshPoint(artifact, rank).program().arena_bytes();
  }
  return found;
}

void Neighbours::checkMemory() const {
  constexpr double gibibyte = 1 << 30;
  // The arena speaks for a rank that is alone.
  if (auto limit = static_cast<double>(memoryBytes()); count > 1 && arenaBytes > limit)
    throw InputError("the {} ranks on this machine need {:.2f} GiB of memory, but may use only "
                     "{:.2f} GiB; spread them over more hosts with mpirun or srun, or compile with "
                     "a smaller micro_batch_size or with recompute=full",
                     count, arenaBytes / gibibyte, limit / gibibyte);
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
    all.arenaBytes += MeshPoint(artifact, rank).program().arena_bytes();
  all.checkMemory();
}

} // namespace lfc::runtime::host
