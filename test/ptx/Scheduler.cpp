#include "test/ptx/Scheduler.h"

#include <algorithm>

namespace lfc::ptx {
namespace {

/// In instructions. A turn ends so that a warp that spins lets the others run.
constexpr int64_t longestTurn = 1 << 16, longestBlock = int64_t{1} << 28;

void checkRegistersInFlight(const Instruction &in, const Wgmmas &wgmmas) {
  if (wgmmas.awaited == wgmmas.committed && !wgmmas.hasOpenGroup)
    return;
  // One wgmma may add to the accumulator of another.
  for (size_t i = in.opcode.starts_with("wgmma") ? 1 : 0; i < in.operands.size(); ++i) {
    bool isWritten = i == 0 && in.hasResult && !in.operands[0].isAddress;
    for (int slot : in.operands[i].slots) {
      if (wgmmas.writer[slot] > wgmmas.awaited)
        throw Fault("it uses the accumulator of a wgmma in flight");
      if (isWritten && wgmmas.reader[slot] > wgmmas.awaited)
        throw Fault("it overwrites an operand of a wgmma in flight");
    }
  }
}

bool hasQuorum(const Instruction &in, Warp &warp, Lanes lanes) {
  if (in.quorum == Instruction::Anyone)
    return true;
  Lanes needed = allLanes;
  if (in.quorum == Instruction::MaskInLastOperand)
    needed = warp.operand(in, in.operands.size() - 1)[std::countr_zero(lanes)];
  return (needed & warp.alive & ~lanes) == 0;
}

void addPath(Warp &warp, const Path &path) {
  if (!path.lanes)
    return;
  auto same = std::ranges::find(warp.paths, path.at, &Path::at);
  if (same == warp.paths.end())
    warp.paths.push_back(path);
  else
    *same = {path.at, same->lanes | path.lanes};
}

void exitLanes(Warp &warp, Lanes lanes) {
  warp.alive &= ~lanes;
  for (Path &path : warp.paths)
    path.isWaiting = false;
  if (!warp.alive)
    for (Barrier &barrier : warp.block.barriers)
      warp.block.releaseIfComplete(barrier);
}

/// Returns whether any lane moved.
bool advance(Warp &warp, Path path) {
  Grid &grid = warp.block.grid;
  const Instruction &in = grid.kernel.code[path.at];
  Lanes active = path.lanes;
  if (!in.guard.slots.empty())
    forEachLane(path.lanes,
                [&](int lane) { active ^= Lanes{!warp.isTrue(in.guard, lane)} << lane; });
  Lanes onward = path.lanes & ~active;

  bool runs = active != 0;
  if (in.flow == Instruction::Branch) {
    addPath(warp, {in.target, active});
  } else if (runs && in.flow == Instruction::Exit) {
    exitLanes(warp, active);
  } else if (runs) {
    try {
      checkRegistersInFlight(in, warp.wgmmas);
      runs = hasQuorum(in, warp, active) && in.handler(in, warp, active);
    } catch (const std::exception &error) {
      throw Fault("warp {}, line {}, {}: {}", warp.index, in.line, in.opcode, error.what());
    }
    if (runs)
      onward = path.lanes;
    else
      addPath(warp, {path.at, active, /*isWaiting=*/true});
  }
  addPath(warp, {path.at + 1, onward});
  grid.counts.instructions[path.at].executed += runs;
  return runs || onward;
}

/// Returns how many instructions it got through.
int64_t takeTurn(Warp &warp) {
  const std::vector<Instruction> &code = warp.block.grid.kernel.code;
  for (Path &path : warp.paths)
    path.isWaiting = false;
  warp.givesWay = false;
  int64_t steps = 0;
  while (steps < longestTurn && !warp.givesWay) {
    auto first = std::ranges::min_element(warp.paths, {}, [&](const Path &path) {
      return std::pair(path.isWaiting, code[path.at].rank);
    });
    if (first == warp.paths.end() || first->isWaiting)
      break;
    Path path = *first;
    warp.paths.erase(first);
    steps += advance(warp, path);
  }
  return steps;
}

std::string describePaths(const Block &block) {
  std::string text;
  for (const Warp &warp : block.warps)
    for (const Path &path : warp.paths) {
      const Instruction &in = block.grid.kernel.code[path.at];
      text += fmt::format("\n  warp {}, lanes {:#010x}: line {}, {}", warp.index, path.lanes,
                          in.line, in.opcode);
    }
  for (const auto &[address, mbarrier] : block.mbarriers)
    text += fmt::format("\n  mbarrier {}: parity {}, lacks {} of {} arrivals and {} bytes", address,
                        mbarrier.parity, mbarrier.pending, mbarrier.expected, mbarrier.bytes);
  return text;
}

void checkTransfersAreAwaited(const Block &block) {
  Clock end;
  for (const Warp &warp : block.warps)
    end.join(warp.clock);
  for (const Access &transfer : block.transfers)
    if (!block.races.hasSeen(end, transfer.event))
      throw Fault("it exits with no wait for the TMA copy at line {}", transfer.line);
}

} // namespace

void runBlock(Block &block) {
  auto isRunning = [](const Warp &warp) { return warp.alive != 0; };
  // A wait that fails may yet have let others go, so a deadlock takes two idle rounds.
  for (int64_t steps = 0, idleRounds = 0; std::ranges::any_of(block.warps, isRunning);) {
    int64_t before = steps;
    for (size_t i = 0, count = block.warps.size(); i < count; ++i)
      steps += takeTurn(block.warps[block.isLate() ? count - 1 - i : i]);
    idleRounds = steps == before ? idleRounds + 1 : 0;
    if (idleRounds == 2)
      throw Fault("a deadlock:{}", describePaths(block));
    if (steps > longestBlock)
      throw Fault("it is still running after {} instructions:{}", steps, describePaths(block));
  }
  checkTransfersAreAwaited(block);
}

} // namespace lfc::ptx
