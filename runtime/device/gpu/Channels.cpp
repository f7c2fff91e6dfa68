#include "runtime/device/gpu/Channels.h"

#include "runtime/device/Slots.h"
#include "runtime/support/Pulse.h"

namespace lfc::runtime::gpu {

Channels::Channels(const schema::Artifact &artifact, Job &job, const Gpu &gpu)
    : program(MeshPoint(artifact, job.rank()).program()), job(job), gpu(gpu),
      ready(gpu.makeEvent()) {
  for (uint32_t index : usedChannels(program)) {
    if (!collectives)
      collectives.emplace(gpu.info.binding());
    channels.emplace(index, Channel{{artifact, *artifact.channels()->Get(index), job.rank()},
                                    gpu.makeStream(Gpu::Priority::High)});
  }
  for (const schema::Transfer *transfer : *program.transfers()) {
    std::vector<Slot> &own = slots.emplace_back();
    for (uint64_t offset : slotOffsets(program, *transfer))
      own.push_back({offset, gpu.makeEvent()});
    channels.at(transfer->channel()).samples[{transfer->range()->bytes()}] =
        [this, transfer](Stream stream) {
          enqueueTransfer(*transfer, transfer->range()->offset(), stream);
        };
  }
}

std::function<void(Stream)> Channels::prepareStatic(const schema::Collective &collective,
                                                    Channel &channel) {
  auto enqueue = [this, &channel, &collective](Stream stream) {
    channel.communicator->enqueue(collective, gpu, stream);
  };
  std::vector<uint64_t> shape = {static_cast<uint64_t>(collective.kind()),
                                 static_cast<uint64_t>(collective.type()),
                                 collective.source()->bytes(), collective.rows()};
  if (collective.sources())
    shape.insert(shape.end(), collective.sources()->begin(), collective.sources()->end());
  if (collective.ownership())
    for (const schema::OwnedRun *run : *collective.ownership()->runs())
      shape.insert(shape.end(),
                   {run->owner(), run->start(), run->count(), run->shard_length(),
                    collective.ownership()->parts(), collective.ownership()->shards()});
  channel.samples.try_emplace(shape, enqueue);
  return enqueue;
}

std::function<void(Stream)> Channels::prepareRouted(const schema::Collective &collective,
                                                    Channel &channel, Rounds &rounds) {
  channel.samples.try_emplace({}, [this, &channel, &collective](Stream stream) {
    channel.communicator->greetAll(gpu.at(collective.source()->offset()),
                                   gpu.at(collective.target()->offset()), stream);
  });
  return [this, &channel, &collective, &rounds,
          &routing = rounds.routing(collective.routes())](Stream stream) {
    channel.communicator->enqueue(collective, routing, rounds.current(), gpu, stream);
  };
}

Enqueue Channels::prepareStart(const schema::Collective &collective, uint32_t position,
                               Rounds &rounds) {
  Channel &channel = channels.at(collective.channel());
  auto enqueue = isRouted(collective) ? prepareRouted(collective, channel, rounds)
                                      : prepareStatic(collective, channel);
  Owned<Event> &done = collectivesDone[position];
  if (!done)
    done = gpu.makeEvent();
  return [this, enqueue, stream = channel.stream.get(), done = done.get()] {
    gpu.record(ready.get(), gpu.stream());
    gpu.await(stream, ready.get());
    enqueue(stream);
    gpu.record(done, stream);
  };
}

Enqueue Channels::prepareWait(uint32_t position) {
  return [this, done = collectivesDone.at(position).get()] { gpu.await(gpu.stream(), done); };
}

// The library connects to a peer at the first call that needs it, and blocks until the peer does
// the same. In a capture or a pipeline's step, the peer may be blocked on another. Which
// connections a call needs depends on its size, so each is tried as it is; zeros stay zeros.
void Channels::connect() {
  auto connectAll = [&] {
    for (auto &[index, channel] : channels) {
      const Members &members = channel.members;
      channel.communicator = std::make_unique<Communicator>(*collectives, shareId(members),
                                                            members.size(), members.own);
      for (auto &[shape, enqueue] : channel.samples)
        enqueue(gpu.stream());
      gpu.finish();
    }
  };
  gpu.explainShortage(connectAll, program.communicator_bytes());
}

void Channels::abort() {
  if (!collectives)
    return;
  pulse::Waiting waiting;
  collectives->beginGroup();
  for (auto &[index, channel] : channels)
    if (channel.communicator)
      channel.communicator->abort();
  collectives->endGroup();
}

std::string Channels::shareId(const Members &members) const {
  if (members.own != 0) {
    std::string id(sizeof(Collectives::Id), '\0');
    job.receive(members.ranks.front(), std::as_writable_bytes(std::span(id)));
    return id;
  }
  std::string id = collectives->makeId();
  for (int rank : std::span(members.ranks).subspan(1))
    job.send(rank, std::as_bytes(std::span(id)));
  return id;
}

void Channels::startTransfer(uint32_t index, uint32_t microBatch) {
  const schema::Transfer &transfer = *program.transfers()->Get(index);
  const Slot &slot = slotOf(index, microBatch);
  Stream stream = channels.at(transfer.channel()).stream.get();
  gpu.record(ready.get(), gpu.stream());
  gpu.await(stream, ready.get());
  enqueueTransfer(transfer, slot.offset, stream);
  gpu.record(slot.done.get(), stream);
}

void Channels::waitForTransfer(uint32_t index, uint32_t microBatch) {
  gpu.await(gpu.stream(), slotOf(index, microBatch).done.get());
}

void Channels::enqueueTransfer(const schema::Transfer &transfer, uint64_t offset, Stream stream) {
  Channel &channel = channels.at(transfer.channel());
  if (channel.members.own == 0)
    channel.communicator->send(gpu.at(offset), transfer.range()->bytes(), 1, stream);
  else
    channel.communicator->receive(gpu.at(offset), transfer.range()->bytes(), 0, stream);
}

const Channels::Slot &Channels::slotOf(uint32_t transfer, uint32_t microBatch) const {
  return slots[transfer][microBatch % slots[transfer].size()];
}

} // namespace lfc::runtime::gpu
