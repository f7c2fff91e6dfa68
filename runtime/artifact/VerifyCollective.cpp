#include "runtime/artifact/Checker.h"

#include <set>

namespace lfc::runtime::verify {
namespace {

using namespace schema;

void verifySources(const Checker &check, const Collective &collective, uint64_t members) {
  const auto *sources = collective.sources();
  check.require(sources && sources->size() == members,
                "it needs a source for each of its {} members", members);
  std::set<uint32_t> senders;
  for (uint32_t member = 0; member < members; ++member) {
    uint32_t source = sources->Get(member);
    check.require(source < members && source != member && senders.insert(source).second,
                  "member {} of {} cannot take from member {}", member, members, source);
  }
}

void verifyPieces(const Checker &check, const Collective &collective, uint64_t members) {
  CollectiveKind kind = collective.kind();
  uint64_t size = elementBytes(collective.type());
  const Range &source = *collective.source(), &target = *collective.target();
  bool splits = kind == CollectiveKind::ReduceScatter || kind == CollectiveKind::AllToAll;
  uint64_t pieces = collective.rows() * (splits ? members : 1);
  check.require(source.bytes() > 0 && pieces > 0 && source.bytes() % (pieces * size) == 0,
                "a source of {} bytes is not {} equal pieces of {}", source.bytes(), pieces,
                EnumNameElementType(collective.type()));
  uint64_t needed = kind == CollectiveKind::AllGather       ? multiply(source.bytes(), members)
                    : kind == CollectiveKind::ReduceScatter ? source.bytes() / members
                                                            : source.bytes();
  check.require(target.bytes() == needed, "the target of {} among {} has {} bytes, but needs {}",
                EnumNameCollectiveKind(kind), members, target.bytes(), needed);
}

const Routes &earlierRoutes(const Checker &check, uint32_t position) {
  const Routes *routes = position < check.command
                             ? check.task->commands()->Get(position)->operation_as_Routes()
                             : nullptr;
  check.require(routes != nullptr, "it goes by command {}, which is no earlier Routes", position);
  return *routes;
}

void verifyRows(const Checker &check, const Collective &collective) {
  const Routes &routes = earlierRoutes(check, collective.routes());
  check.require(routes.channel() == collective.channel(),
                "it is on channel {}, but its routes are for channel {}", collective.channel(),
                routes.channel());
  check.require(collective.rows() == 1, "it goes by routes, but has {} runs", collective.rows());
  uint64_t sorted = collective.source()->bytes(), queue = collective.target()->bytes();
  if (collective.kind() == CollectiveKind::FromExperts)
    std::swap(sorted, queue);
  uint64_t row = sorted / routes.rows();
  check.require(row > 0 && row <= maxCount &&
                    sorted % (routes.rows() * elementBytes(collective.type())) == 0,
                "{} bytes are not {} rows of {}", sorted, routes.rows(),
                EnumNameElementType(collective.type()));
  check.require(queue == row * routes.capacity(), "its queue has {} bytes, but {} rows need {}",
                queue, routes.capacity(), row * routes.capacity());
}

void verifyOwnership(const Checker &check, const Collective &collective, uint64_t members) {
  const Ownership *ownership = collective.ownership();
  check.require(ownership && collective.rows() == 1, "it needs an ownership, and one row");
  uint64_t parts = ownership->parts(), shards = ownership->shards();
  check.require(parts * shards > 0 && members % (parts * shards) == 0,
                "{} members are no replicas of {} parts of {} shards", members, parts, shards);
  uint64_t sharded = collective.source()->bytes() / elementBytes(collective.type());
  uint64_t owned = collective.target()->bytes() / elementBytes(collective.type());
  if (collective.kind() == CollectiveKind::FromOwners)
    std::swap(sharded, owned);
  for (const OwnedRun *run : *ownership->runs()) {
    uint64_t end = add(run->start(), run->count());
    check.requireIndex("a run's owner is member", run->owner(), members);
    check.require(add(run->shard_offset(), run->shard_length()) <= sharded && end < saturated &&
                      end <= multiply(run->shard_length(), shards),
                  "a run of {} from {} lies outside its shards", run->count(), run->start());
    check.require(add(add(run->place(), multiply(parts - 1, run->stride())), run->count()) <= owned,
                  "a run of {} at {} lies outside its owner's {}", run->count(), run->place(),
                  owned);
  }
}

} // namespace

void verifyRoutes(const ProgramChecker &check, const Routes &routes) {
  uint64_t members = check.verifyMembership(routes.channel());
  check.require(check.artifact.channels()->Get(routes.channel())->pipeline_ranks()->size() <= 1,
                "its channel spans pipeline ranks");
  const Range &offsets = *routes.offsets();
  check.verifyRange("the list of offsets", offsets.offset(), offsets.bytes(), sizeof(int32_t));
  uint64_t each = offsets.bytes() / (members * sizeof(int32_t));
  check.require(offsets.bytes() % (members * sizeof(int32_t)) == 0 && each > 1 &&
                    (each - 1) % members == 0,
                "{} bytes are not the offsets of {} members with equal shares of the experts",
                offsets.bytes(), members);
  check.require(routes.rows() > 0 && routes.rows() <= maxCount && routes.capacity() > 0 &&
                    routes.capacity() <= maxCount &&
                    members * routes.rows() / routes.capacity() <= maxCount,
                "{} members cannot pass {} rows each in rounds of {}", members, routes.rows(),
                routes.capacity());
}

void verifyRepeat(const ProgramChecker &check, const Repeat &repeat) {
  const Routes &routes = earlierRoutes(check, repeat.routes());
  const Range &round = *repeat.round();
  check.require(round.bytes() >= sizeof(int32_t), "its round has {} bytes", round.bytes());
  check.verifyRange("the round", round.offset(), round.bytes(), sizeof(int32_t));
  const auto &commands = *check.task->commands();
  uint32_t first = check.command + 1;
  check.require(repeat.commands() <= commands.size() - first,
                "it repeats {} commands, but {} follow", repeat.commands(),
                commands.size() - first);

  // Only the members of the routes' channel agree on the number of rounds.
  int64_t underWay = 0;
  for (uint32_t position = first; position < first + repeat.commands(); ++position) {
    const Command &command = *commands[position];
    check.require(!command.operation_as_Repeat() && !command.operation_as_Routes() &&
                      !command.operation_as_Copy(),
                  "it cannot repeat command {}, a {}", position,
                  EnumNameOperation(command.operation_type()));
    if (const Collective *collective = command.operation_as_Collective()) {
      check.require(collective->channel() == routes.channel(),
                    "it repeats command {}, which is not on its routes' channel", position);
      ++underWay;
    } else if (const Wait *wait = command.operation_as_Wait()) {
      check.require(wait->command() >= first, "it repeats a wait for command {}, but not its start",
                    wait->command());
      --underWay;
    }
  }
  check.require(underWay <= 0, "it repeats a collective, but not the wait for it");
}

void verifyCollective(const ProgramChecker &check, const Collective &collective) {
  CollectiveKind kind = collective.kind();
  check.require(kind <= CollectiveKind::MAX, "its kind of collective is unknown");
  bool gathersFp8 = kind == CollectiveKind::AllGather && collective.type() == ElementType::E4M3;
  check.require(collective.type() <= ElementType::I32 || gathersFp8, "its element type is unknown");
  uint64_t members = check.verifyMembership(collective.channel());
  uint64_t size = elementBytes(collective.type());
  const Range &source = *collective.source(), &target = *collective.target();
  check.verifyRange("the source", source.offset(), source.bytes(), size);
  check.verifyRange("the target", target.offset(), target.bytes(), size);

  if (kind == CollectiveKind::ToExperts || kind == CollectiveKind::FromExperts)
    verifyRows(check, collective);
  else if (kind == CollectiveKind::ToOwners || kind == CollectiveKind::FromOwners)
    verifyOwnership(check, collective, members);
  else
    verifyPieces(check, collective, members);

  bool apart = source.offset() + source.bytes() <= target.offset() ||
               target.offset() + target.bytes() <= source.offset();
  check.require(apart || (kind == CollectiveKind::AllReduce && source.offset() == target.offset()),
                "its source and target overlap");
  if (kind == CollectiveKind::Permute)
    verifySources(check, collective, members);
}

} // namespace lfc::runtime::verify
