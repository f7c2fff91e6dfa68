#include "runtime/device/gpu/Collectives.h"

#include "runtime/device/Handover.h"
#include "runtime/support/Pulse.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace lfc::runtime::gpu {

std::string Collectives::describe(Status result) const {
  return fmt::format("{}{}; its debug variable, such as NCCL_DEBUG=WARN, tells more",
                     errorName(result), lastError ? fmt::format(" ({})", lastError(nullptr)) : "");
}

void Collectives::check(Status result, std::string_view action) const {
  if (result != 0)
    throw RunError("the collective library could not {}: {}", action, describe(result));
}

std::string Collectives::makeId() const {
  Id id = {};
  check(fillId(&id), "make an id");
  return {id.bytes.begin(), id.bytes.end()};
}

Communicator::Communicator(const Collectives &api, const std::string &id, int size, int own)
    : api(api), size(size), own(own), sendCounts(size), receiveCounts(size) {
  Collectives::Id whole = {};
  id.copy(whole.bytes.data(), whole.bytes.size());
  pulse::Waiting waiting;
  api.check(api.join(&handle, size, whole, own), "make a communicator");
  if (api.asyncError)
    probe.emplace([&api, this]() -> std::string {
      Status result = 0;
      if (api.asyncError(handle, &result) != 0 || result == 0)
        return "";
      return "the collective library has lost a link to another rank: " + api.describe(result);
    });
}

Communicator::~Communicator() {
  probe.reset();
  pulse::Waiting waiting;
  if (handle)
    api.destroy(handle);
}

void Communicator::abort() {
  probe.reset();
  api.abort(std::exchange(handle, nullptr));
}

/// The rows of a sum or a gather share a group, and so a launch.
void Communicator::enqueue(const schema::Collective &collective, const Gpu &gpu, Stream stream) {
  pulse::Waiting waiting;
  api.check(api.beginGroup(), "start a group");
  for (uint32_t row = 0; row < collective.rows(); ++row) {
    auto runOf = [&](const schema::Range &range) {
      uint64_t bytes = range.bytes() / collective.rows();
      return std::span(static_cast<std::byte *>(gpu.at(range.offset() + row * bytes)), bytes);
    };
    enqueueRow(collective, runOf(*collective.source()), runOf(*collective.target()), gpu, stream);
  }
  api.check(api.endGroup(), "start a collective");
  enqueuePosted(stream);
}

void Communicator::enqueue(const schema::Collective &collective, const Routing &routing,
                           uint32_t round, const Gpu &gpu, Stream stream) {
  uint64_t rowBytes = routing.rowBytes(collective);
  posted.reserve(2 * routing.experts());
  routing.forEachMessage(collective, round, [&](const RowMessage &message) {
    post(message.from, message.to, gpu.at(message.source), gpu.at(message.target),
         message.rows * rowBytes);
  });
  enqueuePosted(stream);
}

void Communicator::greetAll(void *source, void *target, Stream stream) {
  postToAll(static_cast<std::byte *>(source), static_cast<std::byte *>(target), 0, 1);
  enqueuePosted(stream);
}

void Communicator::postToAll(std::byte *source, std::byte *target, uint64_t step, uint64_t bytes) {
  for (int member = 0; member < size; ++member) {
    post(own, member, source + member * step, target + member * step, bytes);
    if (member != own)
      post(member, own, nullptr, target + member * step, bytes);
  }
}

void Communicator::post(int from, int to, void *source, void *target, uint64_t bytes) {
  if (from == own)
    posted.push_back({sendCounts[to]++, to, true, source, bytes});
  if (to == own)
    posted.push_back({receiveCounts[from]++, from, false, target, bytes});
}

// A group's sends and receives do not wait for each other, unless NCCL cuts it into several
// kernels. NCCL 2.28 cuts where a rank's own messages fill one, and begins the next at its first
// peer again, so ranks that have several messages for a peer can deadlock. Hence a group for each
// turn: both ends of a message count it alike, so each group needs only its peers' same group.
void Communicator::enqueuePosted(Stream stream) {
  pulse::Waiting waiting;
  std::ranges::sort(posted, {}, [](const Message &message) {
    return std::tuple(message.turn, message.peer, message.isSend);
  });
  for (auto next = posted.begin(); next != posted.end();) {
    api.check(api.beginGroup(), "start a group");
    for (uint32_t turn = next->turn; next != posted.end() && next->turn == turn; ++next)
      if (next->isSend)
        send(next->data, next->bytes, next->peer, stream);
      else
        receive(next->data, next->bytes, next->peer, stream);
    api.check(api.endGroup(), "start an exchange");
  }
  posted.clear();
  std::ranges::fill(sendCounts, 0);
  std::ranges::fill(receiveCounts, 0);
}

void Communicator::allGather(const void *source, void *all, uint64_t ownBytes, Stream stream) {
  pulse::Waiting waiting;
  api.check(api.allGather(source, all, ownBytes, api.u8, handle, stream), "gather");
}

void Communicator::send(const void *data, uint64_t bytes, int to, Stream stream) {
  pulse::Waiting waiting;
  api.check(api.send(data, bytes, api.u8, to, handle, stream), "send");
}

void Communicator::receive(void *data, uint64_t bytes, int from, Stream stream) {
  pulse::Waiting waiting;
  api.check(api.receive(data, bytes, api.u8, from, handle, stream), "receive");
}

void Communicator::enqueueRow(const schema::Collective &collective, std::span<std::byte> source,
                              std::span<std::byte> target, const Gpu &gpu, Stream stream) {
  using enum schema::ElementType;
  int type = collective.type() == BF16 ? api.bf16 : collective.type() == F32 ? api.f32 : api.i32;
  size_t targetCount = target.size() / elementBytes(collective.type());
  switch (collective.kind()) {
  case schema::CollectiveKind::AllReduce:
    return api.check(
        api.allReduce(source.data(), target.data(), targetCount, type, api.sum, handle, stream),
        "sum");
  case schema::CollectiveKind::ReduceScatter:
    return api.check(
        api.reduceScatter(source.data(), target.data(), targetCount, type, api.sum, handle, stream),
        "sum");
  case schema::CollectiveKind::AllGather:
    return allGather(source.data(), target.data(), source.size(), stream);
  case schema::CollectiveKind::AllToAll:
    return postToAll(source.data(), target.data(), source.size() / size, source.size() / size);
  case schema::CollectiveKind::Permute:
    for (int member = 0; member < size; ++member)
      post(collective.sources()->Get(member), member, source.data(), target.data(), source.size());
    return;
  case schema::CollectiveKind::ToOwners:
  case schema::CollectiveKind::FromOwners:
    return forEachHandoverMessage(collective, [&](const HandoverMessage &message) {
      post(message.from, message.to, gpu.at(message.source), gpu.at(message.target), message.bytes);
    });
  case schema::CollectiveKind::ToExperts:
  case schema::CollectiveKind::FromExperts:
    return; // the other `enqueue` takes these
  }
}

} // namespace lfc::runtime::gpu
