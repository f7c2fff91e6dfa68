#include "runtime/artifact/verify/Checker.h"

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

} // namespace

void verifyCollective(const ProgramChecker &check, const Collective &collective) {
  CollectiveKind kind = collective.kind();
  check.require(kind <= CollectiveKind::MAX, "its kind of collective is unknown");
  check.require(collective.type() <= ElementType::MAX, "its element type is unknown");
  uint64_t members = check.verifyMembership(collective.channel());
  uint64_t size = elementBytes(collective.type());
  const Range &source = *collective.source(), &target = *collective.target();
  check.verifyRange("the source", source.offset(), source.bytes(), size);
  check.verifyRange("the target", target.offset(), target.bytes(), size);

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

  bool apart = source.offset() + source.bytes() <= target.offset() ||
               target.offset() + target.bytes() <= source.offset();
  check.require(apart || (kind == CollectiveKind::AllReduce && source.offset() == target.offset()),
                "its source and target overlap");
  if (kind == CollectiveKind::Permute)
    verifySources(check, collective, members);
}

} // namespace lfc::runtime::verify
