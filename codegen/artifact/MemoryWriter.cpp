// What an artifact says of a program's memory.

#include "codegen/artifact/ProgramWriter.h"

#include <map>
#include <numeric>
#include <set>

using namespace mlir;

namespace lfc::codegen {
namespace {

/// A buffer of the arena that passes a micro-batch's value from task to task.
struct Passage {
  /// Its tasks and transfers, each with how far ahead of its own micro-batch it uses the buffer.
  std::set<std::pair<Operation *, int64_t>> users;
  std::optional<Location> maker;
};

using Passages = llvm::MapVector<exec::BufferOp, Passage>;

Passages passagesOf(const exec::Program &program, const SymbolTable &symbols) {
  Passages passages;
  auto find = [&](FlatSymbolRefAttr name) {
    auto buffer = symbols.lookup<exec::BufferOp>(name.getAttr());
    bool passes = buffer.getKind() == graph::MemoryKind::Activations && !buffer.getHost();
    return passes ? &passages[buffer] : nullptr;
  };
  for (func::FuncOp task : program.tasks) {
    auto lead = task->getAttrOfType<IntegerAttr>(dist::leadKey);
    for (Operation *command : exec::commandsOf(task))
      for (const exec::Access &access : exec::accessesOf(command)) {
        auto address = access.base.getDefiningOp<exec::AddressOp>();
        if (Passage *passage = address ? find(address.getBufferAttr()) : nullptr) {
          passage->users.emplace(task, address.getSecond() ? lead.getInt() : 0);
          if (access.writes && !passage->maker)
            passage->maker = command->getLoc();
        }
      }
  }
  for (exec::TransferOp transfer : program.transfers)
    if (Passage *passage = find(transfer.getEnd(exec::EntryOp(program.entries[0]).getRank()))) {
      passage->users.emplace(transfer, 0);
      passage->maker = passage->maker.value_or(transfer.getLoc());
    }
  return passages;
}

/// A slot is held from the first step that uses it for a micro-batch to the last. Buffers that have
/// the same users go together, which keeps this short for any count of micro-batches.
std::vector<uint64_t> heldBytesOf(exec::EntryOp entry, const Passages &passages,
                                  const SymbolTable &symbols) {
  std::map<decltype(Passage::users), int64_t> bundles;
  for (auto [buffer, passage] : passages)
    bundles[passage.users] += buffer.getBytes();
  DenseMap<Operation *, SmallVector<std::pair<const int64_t *, int64_t>>> uses;
  for (const auto &[users, bytes] : bundles)
    for (auto [user, lead] : users)
      uses[user].emplace_back(&bytes, lead);

  DenseMap<std::pair<const int64_t *, int64_t>, std::pair<size_t, size_t>> spans;
  size_t time = 0;
  for (auto step : entry.getOps<exec::StepOp>()) {
    for (auto [bytes, lead] : uses.lookup(symbols.lookup(step.getSubjectAttr().getAttr())))
      spans.try_emplace({bytes, step.getMicroBatch() + lead}, time, time).first->second.second =
          time;
    ++time;
  }
  if (spans.empty())
    return {};
  std::vector<uint64_t> changes(time + 1);
  for (auto [slot, span] : spans) {
    changes[span.first] += *slot.first;
    changes[span.second + 1] -= *slot.first;
  }
  changes.pop_back();
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

void writeLayout(const exec::Program &program, const exec::MemoryUse &use,
                 schema::ProgramT &record) {
  record.arena_bytes = use.arenaBytes;
  record.host_bytes = use.hostBytes;
  for (auto [kind, bytes] : llvm::enumerate(use.byKind)) {
    if (static_cast<graph::MemoryKind>(kind) == graph::MemoryKind::Cache && bytes == 0)
      continue;
    schema::MemoryUseT &share = append(record.memory);
    share.kind = stringifyMemoryKind(static_cast<graph::MemoryKind>(kind));
    share.bytes = bytes;
  }
  for (exec::BufferOp buffer : program.buffers) {
    if (buffer.getCopies() > 1)
      record.rings.emplace_back(*buffer.getOffset(), buffer.getStride(), buffer.getCopies());
    if (buffer.getKind() != graph::MemoryKind::Activations && !buffer.getHost())
      record.scratch_offset =
          std::max<uint64_t>(record.scratch_offset, *buffer.getOffset() + buffer.getTotalBytes());
  }
  std::ranges::sort(record.rings, {}, &schema::Ring::offset);
}

} // namespace

void writeMemory(const exec::Program &program, const SymbolTable &symbols,
                 const DenseMap<Operation *, uint32_t> &commandNumbers,
                 function_ref<uint32_t(Location)> locationNumber, schema::ProgramT &record) {
  exec::MemoryUse use = exec::memoryUseOf(program);
  writeLayout(program, use, record);
  Passages passages = passagesOf(program, symbols);
  for (auto [entry, written] : llvm::zip_equal(program.entries, record.entries))
    written->held_bytes = heldBytesOf(entry, passages, symbols);
  if (!use.peakTask)
    return;

  record.peak = std::make_unique<schema::PeakT>();
  record.peak->task = llvm::find(program.tasks, use.peakTask) - program.tasks.begin();
  record.peak->command = commandNumbers.at(exec::commandsOf(use.peakTask)[use.peakCommand]);
  std::map<std::tuple<graph::MemoryKind, uint32_t, bool>, schema::HoldingT *> holdings;
  auto hold = [&](graph::MemoryKind kind, Location maker, bool betweenTasks, int64_t tensors,
                  int64_t bytes) {
    uint32_t location = locationNumber(maker);
    schema::HoldingT *&holding = holdings[{kind, location, betweenTasks}];
    if (!holding) {
      holding = &append(record.peak->holdings);
      *holding = {{}, stringifyMemoryKind(kind).str(), location, 0, 0, betweenTasks};
    }
    holding->tensors += tensors;
    holding->bytes += bytes;
  };
  for (exec::Lifetime &each : use.alive)
    hold(exec::kindOf(each.alloc), each.alloc.getLoc(), false, 1, each.bytes);
  for (auto &[buffer, passage] : passages)
    hold(buffer.getKind(), passage.maker.value_or(buffer.getLoc()), true, buffer.getCopies(),
         buffer.getTotalBytes());
}

} // namespace lfc::codegen
