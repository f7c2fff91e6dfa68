#include "runtime/device/Slots.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <span>

namespace lfc::runtime {
namespace {

using namespace schema;

/// The ring whose first slot holds the offset, if there is one.
const Ring *ringAt(const Program &program, uint64_t offset) {
  const auto &rings = *program.rings();
  auto after = std::partition_point(rings.begin(), rings.end(),
                                    [&](const Ring *ring) { return ring->offset() <= offset; });
  if (after == rings.begin())
    return nullptr;
  const Ring *ring = *(after - 1);
  return offset - ring->offset() < ring->bytes() ? ring : nullptr;
}

/// Replaces every arena offset in a command with what `move` makes of it.
class OffsetMover {
public:
  explicit OffsetMover(std::function<uint64_t(uint64_t)> move) : move(std::move(move)) {}

  void operator()(CommandT &command) const {
    OperationUnion &operation = command.operation;
    if (LaunchT *launch = operation.AsLaunch())
      visit(*launch);
    else if (LaunchesT *several = operation.AsLaunches())
      std::ranges::for_each(several->launches, [&](const auto &each) { visit(*each); });
    else if (GemmT *gemm = operation.AsGemm())
      visitAll(gemm->a, gemm->b, gemm->c, gemm->bias, gemm->addend, gemm->workspace, gemm->scales);
    else if (GroupedGemmT *grouped = operation.AsGroupedGemm())
      visitAll(grouped->a, grouped->b, grouped->c, grouped->offsets, grouped->workspace,
               grouped->scales);
    else if (AttentionT *attention = operation.AsAttention())
      visit(*attention);
    else if (AttentionGradT *grad = operation.AsAttentionGrad())
      visitAll(grad->forward, grad->d_out, grad->dq, grad->dk, grad->dv);
    else if (CollectiveT *collective = operation.AsCollective())
      visitAll(collective->source, collective->target);
    else if (CopyT *copy = operation.AsCopy())
      visitAll(copy->source, copy->target);
    else if (RoutesT *routes = operation.AsRoutes())
      visitAll(routes->offsets);
    else if (RepeatT *repeat = operation.AsRepeat())
      visitAll(repeat->round);
  }

private:
  void visit(LaunchT &launch) const {
    std::ranges::transform(launch.arguments, launch.arguments.begin(), move);
  }
  void visit(ViewT &view) const { view.offset = move(view.offset); }
  void visit(Range &range) const { range = {move(range.offset()), range.bytes()}; }
  void visit(ScalesT &scales) const { visitAll(scales.a, scales.b); }
  void visit(AttentionT &attention) const {
    visitAll(attention.q, attention.k, attention.v, attention.out, attention.lse, attention.random,
             attention.workspace, attention.origin, attention.spans);
  }
  void visitAll(auto &...parts) const { ((parts ? visit(*parts) : void()), ...); }

  std::function<uint64_t(uint64_t)> move;
};

/// The different lengths of the rings that the task works on.
std::set<uint64_t> ringLengths(const Program &program, const Task &task) {
  std::set<uint64_t> lengths;
  if (program.rings()->size() == 0)
    return lengths;
  OffsetMover note([&](uint64_t offset) {
    if (const Ring *ring = ringAt(program, offset))
      lengths.insert(ring->copies());
    return offset;
  });
  for (const Command *command : *task.commands())
    note(*std::unique_ptr<CommandT>(command->UnPack()));
  return lengths;
}

flatbuffers::DetachedBuffer copyFor(const Program &program, const Task &task, uint32_t microBatch) {
  std::unique_ptr<TaskT> copy(task.UnPack());
  for (std::unique_ptr<CommandT> &command : copy->commands) {
    uint32_t own = microBatch + (command->second ? task.lead() : 0);
    OffsetMover([&](uint64_t offset) {
      const Ring *ring = ringAt(program, offset);
      return ring ? offset + own % ring->copies() * ring->bytes() : offset;
    })(*command);
  }
  return packTable(*copy);
}

bool hasReplacements(const Task &task) {
  return std::ranges::any_of(*task.commands(),
                             [](const Command *each) { return each->replacement() != nullptr; });
}

flatbuffers::DetachedBuffer withReplacements(const Task &task, const TileChoices &choices) {
  std::unique_ptr<TaskT> copy(task.UnPack());
  for (auto command = copy->commands.begin(); command != copy->commands.end(); ++command) {
    std::unique_ptr<ReplacementT> replacement = std::move((*command)->replacement);
    auto choice = replacement ? choices.find(replacement->kind) : choices.end();
    if (choice == choices.end())
      continue;
    for (const auto &covered : std::span(command, replacement->commands))
      covered->operation.Set(LaunchesT());
    (*command)->operation.Set(std::move(*replacement->choices[choice->second]));
    (*command)->extent = replacement->extent;
  }
  return packTable(*copy);
}

} // namespace

TileChoices preferredChoices(const Program &program) {
  TileChoices choices;
  for (const Task *task : *program.tasks())
    for (const Command *command : *task->commands())
      if (command->replacement() && command->replacement()->preferred())
        choices[command->replacement()->kind()] = 0;
  return choices;
}

TaskVariants::TaskVariants(const Program &program, const TileChoices &tileChoices)
    : byMicroBatch(program.tasks()->size()) {
  std::vector<std::set<uint32_t>> microBatches(byMicroBatch.size());
  for (const Entry *entry : *program.entries())
    for (const Invocation *invocation : *entry->invocations())
      if (invocation->action() == Action::Run)
        microBatches[invocation->index()].insert(invocation->micro_batch());

  for (uint32_t index = 0; index < byMicroBatch.size(); ++index) {
    const Task &written = *program.tasks()->Get(index);
    const Task &task =
        hasReplacements(written)
            ? *flatbuffers::GetRoot<Task>(
                  storage.emplace_back(withReplacements(written, tileChoices)).data())
            : written;
    std::vector<uint32_t> &choices = byMicroBatch[index];
    std::set<uint64_t> lengths = ringLengths(program, task);
    if (lengths.empty()) {
      choices.push_back(variants.size());
      variants.push_back(&task);
      continue;
    }
    std::map<std::vector<uint64_t>, uint32_t> bySlots;
    for (uint32_t microBatch : microBatches[index]) {
      std::vector<uint64_t> slots;
      slots.reserve(lengths.size());
      for (uint64_t length : lengths)
        slots.push_back(microBatch % length);
      auto [variant, isNew] = bySlots.try_emplace(slots, variants.size());
      if (isNew) {
        storage.push_back(copyFor(program, task, microBatch));
        variants.push_back(flatbuffers::GetRoot<Task>(storage.back().data()));
      }
      choices.resize(microBatch + 1, variant->second);
    }
  }
}

std::vector<uint64_t> slotOffsets(const Program &program, const Transfer &transfer) {
  std::vector<uint64_t> offsets = {transfer.range()->offset()};
  if (const Ring *ring = ringAt(program, offsets.front()))
    while (offsets.size() < ring->copies())
      offsets.push_back(offsets.back() + ring->bytes());
  return offsets;
}

} // namespace lfc::runtime
