// Barriers, mbarriers and fences.

#include "test/ptx/Block.h"
#include "test/ptx/Decoder.h"

namespace lfc::ptx {
namespace {

bool doNothing(const Instruction &, Warp &, Lanes) { return true; }

int64_t readCount(const Instruction &in, Warp &warp, size_t operand, int lane) {
  return static_cast<uint32_t>(warp.operand(in, operand)[lane]);
}

template <bool Waits>
bool meetAtBarrier(const Instruction &in, Warp &warp, Lanes lanes) {
  if (warp.atBarrier == Warp::Outside) {
    int lane = std::countr_zero(lanes);
    Barrier &barrier = warp.block.barriers.at(readCount(in, warp, 0, lane));
    int64_t expected = readCount(in, warp, 1, lane);
    if (expected % 32 != 0 || (barrier.arrived && expected != barrier.expected))
      throw Fault("the barrier's {} threads must be whole warps, and the same for all", expected);
    barrier.expected = expected;
    barrier.arrived += 32;
    barrier.clock.join(warp.clock);
    warp.tick();
    if (Waits) {
      barrier.waiting.push_back(&warp);
      warp.atBarrier = Warp::Waiting;
    }
    warp.block.releaseIfComplete(barrier);
  }
  if (warp.atBarrier == Warp::Waiting)
    return false;
  warp.atBarrier = Warp::Outside;
  return true;
}

/// `init`, and `inval`, which has no count.
bool resetMbarrier(const Instruction &in, Warp &warp, Lanes lanes) {
  std::map<uint32_t, Mbarrier> &all = warp.block.mbarriers;
  forEachLane(lanes, [&](int lane) {
    uint32_t address = warp.sharedAddress(in.operands.at(0), in.space, lane);
    warp.access(in, {Space::Shared, address}, lane, 8, /*isWrite=*/true);
    Mbarrier &mbarrier = all[address];
    if (!mbarrier.agent)
      mbarrier.agent = firstMbarrierAgent + static_cast<int>(all.size()) - 1;
    if (mbarrier.agent >= agentCount)
      throw Fault("the interpreter has room for {} mbarriers", agentCount - firstMbarrierAgent);
    int64_t count = readCount(in, warp, 1, lane);
    mbarrier = {
        .agent = mbarrier.agent, .expected = count, .pending = count, .time = mbarrier.time};
  });
  return true;
}

/// The result, a token for `try_wait`, is the parity of the phase.
template <bool ExpectsBytes>
bool arriveAtMbarrier(const Instruction &in, Warp &warp, Lanes lanes) {
  forEachLane(lanes, [&](int lane) {
    Mbarrier &mbarrier = warp.block.mbarrier(in, 1, warp, lane);
    int64_t count = in.operands.size() > 2 ? readCount(in, warp, 2, lane) : 1;
    warp.operand(in, 0)[lane] = mbarrier.parity;
    mbarrier.arrivalsClock.join(warp.clock);
    mbarrier.update(ExpectsBytes ? 1 : count, ExpectsBytes ? count : 0);
  });
  warp.tick();
  warp.givesWay = warp.block.isLate();
  return true;
}

bool expectBytes(const Instruction &in, Warp &warp, Lanes lanes) {
  forEachLane(lanes, [&](int lane) {
    warp.block.mbarrier(in, 0, warp, lane).update(0, readCount(in, warp, 1, lane));
  });
  return true;
}

/// `try_wait` may suspend a thread for any time. Here it does so until it can give true.
bool waitAtMbarrier(const Instruction &in, Warp &warp, Lanes lanes) {
  bool isOver = true;
  Mbarrier *last = nullptr;
  forEachLane(lanes, [&](int lane) {
    Mbarrier &mbarrier = warp.block.mbarrier(in, 1, warp, lane);
    uint32_t parity = warp.operand(in, 2)[lane] & 1;
    for (; mbarrier.parity == parity && !mbarrier.transfers.empty(); mbarrier.transfers.pop_front())
      mbarrier.transfers.front()();
    if (mbarrier.parity == parity)
      isOver = false;
    else if (std::exchange(last, &mbarrier) != &mbarrier)
      warp.clock.join(mbarrier.completedClock);
  });
  if (isOver)
    forEachLane(lanes, [&](int lane) { warp.operand(in, 0)[lane] = 1; });
  return isOver;
}

bool fenceAsyncProxy(const Instruction &, Warp &warp, Lanes) {
  warp.clock.fenced = warp.clock.seen;
  warp.tick();
  return true;
}

Handler decodeMbarrier(Opcode &opcode, Instruction &in) {
  in.space = opcode.takeSpace();
  opcode.ignore({"acquire", "release", "cta", "cluster"});
  if (opcode.takeOneOf({"init", "inval"}) >= 0)
    return resetMbarrier;
  if (opcode.take("arrive"))
    return opcode.take("expect_tx") ? arriveAtMbarrier<true> : arriveAtMbarrier<false>;
  if (opcode.take("expect_tx")) {
    opcode.take("relaxed");
    return expectBytes;
  }
  opcode.take("parity");
  return opcode.take("try_wait") ? waitAtMbarrier : nullptr;
}

Handler decodeFence(Opcode &opcode) {
  Space space = opcode.takeSpace();
  if (opcode.take("proxy") && opcode.take("async"))
    return space == Space::Global ? doNothing : fenceAsyncProxy;
  opcode.ignore({"sc", "acq_rel", "acquire", "release", "cta", "cluster", "gpu", "gl", "sys",
                 "mbarrier_init", "tensormap::generic"});
  return doNothing;
}

} // namespace

Handler decodeSynchronization(Opcode &opcode, Instruction &in) {
  if (opcode.name == "mbarrier")
    return decodeMbarrier(opcode, in);
  in.hasResult = false;
  if (opcode.name == "fence" || opcode.name == "membar")
    return decodeFence(opcode);
  if (opcode.name == "trap")
    return [](const Instruction &, Warp &, Lanes) -> bool { throw Fault("the kernel traps"); };
  if (opcode.name == "nanosleep" || opcode.name == "setmaxnreg") {
    opcode.ignore({"inc", "dec", "sync"});
    return doNothing;
  }
  if (opcode.name != "bar" && opcode.name != "barrier")
    return nullptr;
  if (opcode.take("warp")) {
    in.quorum = Instruction::MaskInLastOperand;
    return opcode.take("sync") && in.operands.size() == 1 ? doNothing : nullptr;
  }
  opcode.take("cta");
  in.quorum = Instruction::WholeWarp;
  return opcode.take("sync")     ? meetAtBarrier<true>
         : opcode.take("arrive") ? meetAtBarrier<false>
                                 : nullptr;
}

} // namespace lfc::ptx
