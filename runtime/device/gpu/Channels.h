#pragma once

#include "runtime/device/gpu/Collectives.h"
#include "runtime/ranks/Job.h"
#include "runtime/ranks/Members.h"

#include <map>

namespace lfc::runtime::gpu {

/// A rank's communicators and their streams, which events tie to the GPU's own stream. It must
/// outlive the commands that it prepares, and their graphs.
class Channels {
public:
  /// Does not communicate. Throws InputError if the program needs a library that is missing.
  Channels(const schema::Artifact &artifact, Job &job, const Gpu &gpu);

  /// `position` is the collective's in its task, and `rounds` are the task's.
  Enqueue prepareStart(const schema::Collective &collective, uint32_t position, Rounds &rounds);
  Enqueue prepareWait(uint32_t position);

  /// Makes the communicators and their connections, while the arena is still all zeros. All ranks
  /// call it together. A collective that is prepared later connects when it first runs.
  void connect();
  /// Gives up all work in flight. Its graphs must be gone, and nothing can be started afterwards.
  void abort();
  bool communicates() const { return !channels.empty(); }

  /// Transfers are not captured, as each spans tasks.
  void startTransfer(uint32_t index, uint32_t microBatch);
  void waitForTransfer(uint32_t index, uint32_t microBatch);

private:
  struct Channel {
    Members members;
    Owned<Stream> stream;
    std::unique_ptr<Communicator> communicator;
    /// One use of each kind and size, in an order that all members share.
    std::map<std::vector<uint64_t>, std::function<void(Stream)>> samples;
  };
  struct Slot {
    uint64_t offset;
    Owned<Event> done;
  };

  /// Both return what puts the collective on a stream, and add to the channel's samples.
  std::function<void(Stream)> prepareStatic(const schema::Collective &collective, Channel &channel);
  std::function<void(Stream)> prepareRouted(const schema::Collective &collective, Channel &channel,
                                            Rounds &rounds);
  std::string shareId(const Members &members) const;
  void enqueueTransfer(const schema::Transfer &transfer, uint64_t offset, Stream stream);
  const Slot &slotOf(uint32_t transfer, uint32_t microBatch) const;

  const schema::Program &program;
  Job &job;
  const Gpu &gpu;
  std::optional<Collectives> collectives;
  std::map<uint32_t, Channel> channels;
  /// Marks how far the GPU's stream has come, for a channel to start from.
  Owned<Event> ready;
  /// By position. A wait takes its event as it is when enqueued or captured, so all tasks and
  /// rounds share them.
  std::map<uint32_t, Owned<Event>> collectivesDone;
  /// For each transfer.
  std::vector<std::vector<Slot>> slots;
};

} // namespace lfc::runtime::gpu
