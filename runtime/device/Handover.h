// The messages of a `ToOwners` or `FromOwners`, on any device. `Ownership` in Artifact.fbs defines
// them.

#pragma once

#include "runtime/artifact/Tables.h"

#include <algorithm>

namespace lfc::runtime {

inline bool isHandover(const schema::Collective &collective) {
  return collective.kind() == schema::CollectiveKind::ToOwners ||
         collective.kind() == schema::CollectiveKind::FromOwners;
}

/// Between two members, or within one. Both ends are arena offsets.
struct HandoverMessage {
  int from, to;
  uint64_t source, target, bytes;
};

/// Goes through the messages of all members, in an order that all of them see alike. There is one
/// for each part of each run in each shard, and none is too long for a count of 32 bits.
template <typename Take>
void forEachHandoverMessage(const schema::Collective &collective, const Take &take) {
  constexpr uint64_t longest = 1 << 28;
  const schema::Ownership &ownership = *collective.ownership();
  uint64_t size = elementBytes(collective.type());
  uint64_t source = collective.source()->offset(), target = collective.target()->offset();
  uint64_t parts = ownership.parts(), shards = ownership.shards();
  for (const schema::OwnedRun *run : *ownership.runs())
    for (uint64_t done = 0, count = 0; done < run->count(); done += count) {
      uint64_t shard = (run->start() + done) / run->shard_length();
      uint64_t within = (run->start() + done) % run->shard_length();
      count = std::min({run->count() - done, run->shard_length() - within, longest});
      uint64_t replica = run->owner() / (parts * shards),
               held = (run->shard_offset() + within) * size;
      for (uint64_t part = 0; part < parts; ++part) {
        auto holder = static_cast<int>((replica * parts + part) * shards + shard);
        auto owner = static_cast<int>(run->owner());
        uint64_t owned = (run->place() + part * run->stride() + done) * size;
        take(collective.kind() == schema::CollectiveKind::ToOwners
                 ? HandoverMessage{holder, owner, source + held, target + owned, count * size}
                 : HandoverMessage{owner, holder, source + owned, target + held, count * size});
      }
    }
}

} // namespace lfc::runtime
