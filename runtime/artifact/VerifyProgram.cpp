// Tasks, transfers and entries, and that the programs agree on what passes between them.

#include "runtime/artifact/Checker.h"
#include "runtime/support/Hash.h"

#include <map>
#include <set>

namespace lfc::runtime::verify {
namespace {

using namespace schema;

/// By channel and entry, a hash of what a program starts there, in order. It covers the channels
/// that span pipeline ranks; on the others all members run the same program.
using Traffic = std::map<uint32_t, std::map<std::string_view, uint64_t>>;

class ProgramVerifier {
public:
  ProgramVerifier(const Checker &checker, uint32_t index)
      : check(checker, index), artifact(check.artifact), program(check.program) {}

  Traffic verify() {
    for (const Task *task : *program.tasks())
      verifyTask(*task);
    for (const Transfer *transfer : *program.transfers())
      verifyTransfer(*transfer);
    std::multiset<std::string_view> names;
    for (const Entry *entry : *program.entries()) {
      verifyEntry(*entry);
      names.insert(entry->name()->string_view());
    }
    std::vector<std::string_view> entries = {"initialize", "refresh"};
    auto need = [&](bool holds, std::initializer_list<std::string_view> own) {
      if (holds)
        entries.insert(entries.end(), own);
    };
    const bool trains = artifact.objective() != Objective::Generate;
    need(trains, {"train"});
    need(trains && artifact.objective() != Objective::Grpo, {"evaluate"});
    need(artifact.generation(), {"prefill", "decode", "copy_cache"});
    need(artifact.rollouts(), {"clear_cache"});
    need(!trains && findOutput(artifact, "shortfalls"), {"score"});
    need(!trains && artifact.vision(), {"encode"});
    for (std::string_view needed : entries)
      check.require(names.count(needed) == 1, "it needs one entry named {}", needed);
    return std::move(traffic);
  }

private:
  /// A collective or a transfer, with a hash of all that its members must agree on.
  struct Exchange {
    uint32_t channel;
    uint64_t signature;
  };

  bool spansPipelineRanks(uint32_t channel) const {
    return artifact.channels()->Get(channel)->pipeline_ranks()->size() > 1;
  }

  static Exchange exchangeOf(const Collective &collective) {
    std::vector<uint64_t> fields = {static_cast<uint64_t>(collective.kind()),
                                    static_cast<uint64_t>(collective.type()), collective.rows(),
                                    collective.source()->bytes()};
    if (const auto *sources = collective.sources())
      fields.insert(fields.end(), sources->begin(), sources->end());
    return {collective.channel(), hashBytes(std::as_bytes(std::span(fields)))};
  }

  void verifyExtent(const Command &command) const {
    check.requireIndex("it has extent", command.extent(), artifact.extents()->size());
    const Gemm *gemm = command.operation_as_Gemm();
    const Attention *attention = command.operation_as_AttentionGrad()
                                     ? command.operation_as_AttentionGrad()->forward()
                                     : command.operation_as_Attention();
    int64_t rows = 0;
    if (gemm && !gemm->scales() &&
        (gemm->a()->shape()->size() == 3 || !gemm->transpose_a() || !gemm->transpose_b()))
      rows = gemm->a()->shape()->Get(0);
    if (attention && !attention->cached() && attention->q()->shape()->Get(0) == 1 &&
        std::cmp_less_equal(attention->whole_length(), attention->q()->shape()->Get(1)))
      rows = attention->q()->shape()->Get(1);
    check.require(command.operation_as_Launch() ||
                      (rows > 0 && rows % artifact.extents()->Get(command.extent())->size() == 0),
                  "it has no rows that its extent could count");
  }

  void verifyTask(const Task &task) {
    check.task = &task;
    std::vector<Exchange> &exchanges = taskExchanges.emplace_back();
    std::set<uint32_t> started;
    for (check.command = 0; check.command < task.commands()->size(); ++check.command) {
      const Command &command = *task.commands()->Get(check.command);
      check.requireIndex("it has location", command.location(), artifact.locations()->size());
      check.require(!command.second() || task.second_parts(),
                    "it is for a second micro-batch, which its task does not have");
      if (const Launch *launch = command.operation_as_Launch()) {
        verifyLaunch(check, *launch);
      } else if (const Gemm *gemm = command.operation_as_Gemm()) {
        verifyGemm(check, *gemm);
      } else if (const GroupedGemm *grouped = command.operation_as_GroupedGemm()) {
        verifyGroupedGemm(check, *grouped);
      } else if (const Attention *attention = command.operation_as_Attention()) {
        verifyAttention(check, *attention);
      } else if (const AttentionGrad *grad = command.operation_as_AttentionGrad()) {
        verifyAttentionGrad(check, *grad);
      } else if (const Collective *collective = command.operation_as_Collective()) {
        verifyCollective(check, *collective);
        started.insert(check.command);
        if (spansPipelineRanks(collective->channel()))
          exchanges.push_back(exchangeOf(*collective));
      } else if (const Copy *copy = command.operation_as_Copy()) {
        verifyCopy(*copy->source(), *copy->target());
        started.insert(check.command);
      } else if (const Routes *routes = command.operation_as_Routes()) {
        verifyRoutes(check, *routes);
      } else if (const Repeat *repeat = command.operation_as_Repeat()) {
        verifyRepeat(check, *repeat);
      } else if (const Wait *wait = command.operation_as_Wait()) {
        check.require(started.erase(wait->command()) == 1,
                      "it waits for command {}, which is no collective or copy under way",
                      wait->command());
      } else {
        check.require(false, "its operation is unknown");
      }
      if (command.extent() != -1)
        verifyExtent(command);
      if (command.replacement())
        verifyReplacement(check, *command.replacement());
    }
    if (!started.empty()) {
      check.command = *started.begin();
      check.require(false, "nothing waits for it");
    }
    check.task = nullptr;
  }

  void verifyCopy(const Range &source, const Range &target) const {
    check.require(source.bytes() == target.bytes() &&
                      (source.offset() < hostBase) != (target.offset() < hostBase),
                  "it needs ranges of one size, in the arena and in host memory");
    check.verifyAnyRange("the source", source.offset(), source.bytes());
    check.verifyAnyRange("the target", target.offset(), target.bytes());
  }

  void verifyTransfer(const Transfer &transfer) {
    uint64_t members = check.verifyMembership(transfer.channel());
    check.require(members == 2, "a transfer's channel has {} members, not 2", members);
    const Range &range = *transfer.range();
    check.require(range.bytes() > 0, "a transfer is empty");
    transferSlots.push_back(check.verifyRange("a transfer", range.offset(), range.bytes()));
  }

  void record(std::string_view entry, const Exchange &exchange) {
    uint64_t &hash = traffic[exchange.channel][entry];
    hash = hashBytes(std::as_bytes(std::span(&exchange.signature, 1)), hash);
  }

  void verifyEntry(const Entry &entry) {
    std::string_view name = entry.name()->string_view();
    uint64_t microBatches = artifact.global_batch_size() / artifact.micro_batch_size() /
                            MeshPoint(artifact, 0).countOver(*artifact.replica_axes());
    std::map<std::pair<uint32_t, uint64_t>, uint32_t> underWay; // by transfer and slot
    for (const Invocation *invocation : *entry.invocations()) {
      uint32_t index = invocation->index(), microBatch = invocation->micro_batch();
      check.require(invocation->action() <= Action::MAX, "entry {} has an unknown action", name);
      check.require(microBatch < microBatches, "entry {} takes micro-batch {} of {}", name,
                    microBatch, microBatches);
      if (invocation->action() == Action::Run) {
        check.require(index < program.tasks()->size(), "entry {} runs task {} of {}", name, index,
                      program.tasks()->size());
        int64_t second = int64_t{microBatch} + program.tasks()->Get(index)->lead();
        check.require(second >= 0 && std::cmp_less(second, microBatches),
                      "entry {} takes micro-batch {} of {}", name, second, microBatches);
        for (const Exchange &exchange : taskExchanges[index])
          record(name, exchange);
        continue;
      }

      check.require(index < program.transfers()->size(), "entry {} names transfer {} of {}", name,
                    index, program.transfers()->size());
      std::pair slot(index, microBatch % transferSlots[index]);
      if (invocation->action() == Action::Start) {
        check.require(underWay.emplace(slot, microBatch).second,
                      "entry {} starts transfer {} for micro-batch {} in a slot that is busy", name,
                      index, microBatch);
        const Transfer &transfer = *program.transfers()->Get(index);
        if (spansPipelineRanks(transfer.channel()))
          record(name, {transfer.channel(), transfer.range()->bytes()});
      } else {
        auto started = underWay.extract(slot);
        check.require(started && started.mapped() == microBatch,
                      "entry {} waits for transfer {} of micro-batch {}, which is not under way",
                      name, index, microBatch);
      }
    }
    check.require(underWay.empty(), "entry {} ends with a transfer under way", name);
  }

  ProgramChecker check;
  const Artifact &artifact;
  const Program &program;
  std::vector<std::vector<Exchange>> taskExchanges;
  std::vector<uint64_t> transferSlots;
  Traffic traffic;
};

} // namespace

void verifyPrograms(const Checker &check) {
  std::vector<Traffic> traffic(check.artifact.programs()->size());
  for (uint32_t index = 0; index < traffic.size(); ++index)
    traffic[index] = ProgramVerifier(check, index).verify();

  for (uint32_t channel = 0; channel < check.artifact.channels()->size(); ++channel) {
    const auto &ranks = *check.artifact.channels()->Get(channel)->pipeline_ranks();
    for (uint32_t rank : ranks)
      check.require(traffic[rank][channel] == traffic[ranks[0]][channel],
                    "pipeline ranks {} and {} differ in what they start on channel {}", ranks[0],
                    rank, channel);
  }
}

} // namespace lfc::runtime::verify
