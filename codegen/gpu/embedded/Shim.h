// Runs printed GPU kernels on the host, and aborts where a GPU would fault or hang.
//
// A block's threads are fibers on the calling thread. Each runs until it stops: at a warp's
// instruction such as a shuffle, at a barrier or at its end. A warp goes on from an instruction
// when all its lanes have stopped at that same one, and the block goes on from a barrier when all
// its warps have. Odd blocks take their threads in reverse, and shared memory starts as NaNs, so
// that a missing barrier changes the result.
//
// This is compiled with every emulated artifact, so it keeps to light C headers.

#pragma once

#include <stdio.h>
#include <sys/mman.h>

#if !defined(__x86_64__) && !defined(LFC_PORTABLE_FIBERS)
#define LFC_PORTABLE_FIBERS
#endif
#ifdef LFC_PORTABLE_FIBERS
#include <ucontext.h>
#endif

namespace lfc::emulation {

//===-- Contexts --===//

#ifdef LFC_PORTABLE_FIBERS

using Context = ucontext_t;

static void switchContext(Context &from, Context &to) { swapcontext(&from, &to); }

static void makeContext(Context &context, char *stack, size_t bytes, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = bytes;
  context.uc_link = nullptr;
  makecontext(&context, entry, 0);
}

#else

/// A stack pointer. At it lie the six callee-saved registers, and then where to go on.
using Context = void **;

void switchContext(Context &from, Context &to) asm("lfcSwitchContext");
asm(R"(
  .pushsection .text
  .globl lfcSwitchContext
  .hidden lfcSwitchContext
lfcSwitchContext:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

static void makeContext(Context &context, char *stack, size_t bytes, void (*entry)()) {
  context = reinterpret_cast<void **>(stack + bytes) - 8;
  context[6] = reinterpret_cast<void *>(entry);
  context[7] = nullptr; // the return address that a call would have left
}

#endif

//===-- State --===//

struct Kernel {
  const char *name;
  void (*body)(void *const *arguments);
  unsigned blocks;
  unsigned threads;
  size_t sharedBytes;
  /// Whether it has a barrier or a shuffle. If not, its threads run in a plain loop.
  bool cooperates;
};

/// Where a thread waits: a barrier's source line, an instruction's negated, or `finished`.
using Stop = int;
constexpr Stop finished = 0;

struct Fiber {
  Context context;
  Stop stop;
  /// Does the instruction for a whole warp, from each lane's `operands`.
  void (*instruction)(const Fiber *warp);
  void *operands;

  template <class Operands>
  Operands &operandsAs() const {
    return *static_cast<Operands *>(operands);
  }
};

/// Not a power of two, so that the stacks' tops fall into different cache sets.
constexpr size_t stackBytes = 128 * 1024 + 320;

/// The memory for one block at a time. Only the pages that are touched take room.
struct Multiprocessor {
  Multiprocessor *nextIdle;
  Context scheduler;
  Fiber fibers[LFC_MAX_THREADS];
  alignas(1024) char shared[LFC_SHARED_BYTES + 1];
  alignas(64) char stacks[LFC_MAX_THREADS][stackBytes];
};

struct Coordinate {
  unsigned x;
};

struct Running {
  const Kernel *kernel;
  void *const *arguments;
  Multiprocessor *processor;
  Coordinate block;
  Coordinate thread;
};

static thread_local Running running;

template <class... Values>
[[noreturn, gnu::cold]] void fail(const char *format, Values... values) {
  fprintf(stderr, "emulated kernel %s, block %u, thread %u: ", running.kernel->name,
          running.block.x, running.thread.x);
  fprintf(stderr, format, values...);
  fputc('\n', stderr);
  __builtin_abort();
}

/// Keeps one multiprocessor for each host thread that has run at once, until the library is closed.
class Pool {
public:
  Multiprocessor *take() {
    lock();
    Multiprocessor *processor = idle;
    if (processor)
      idle = processor->nextIdle;
    unlock();
    if (processor)
      return processor;
    void *memory = mmap(nullptr, sizeof(Multiprocessor), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED)
      fail("cannot map %zu bytes for the threads' stacks", sizeof(Multiprocessor));
    return static_cast<Multiprocessor *>(memory);
  }

  void giveBack(Multiprocessor *processor) {
    lock();
    processor->nextIdle = idle;
    idle = processor;
    unlock();
  }

  ~Pool() {
    while (idle)
      munmap(take(), sizeof(Multiprocessor));
  }

private:
  void lock() {
    while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE)) {
    }
  }
  void unlock() { __atomic_clear(&locked, __ATOMIC_RELEASE); }

  Multiprocessor *idle = nullptr;
  bool locked = false;
};

static Pool pool;

//===-- What a kernel calls --===//

[[gnu::noinline]] static void stopAt(Stop stop) {
  Fiber &fiber = running.processor->fibers[running.thread.x];
  fiber.stop = stop;
  switchContext(fiber.context, running.processor->scheduler);
}

template <class Operands>
void together(int line, Operands &operands, void (*instruction)(const Fiber *warp)) {
  Fiber &fiber = running.processor->fibers[running.thread.x];
  fiber.operands = &operands;
  fiber.instruction = instruction;
  stopAt(-line);
}

static unsigned lanesOfWarp(unsigned thread) {
  unsigned left = running.kernel->threads - thread / LFC_WARP_WIDTH * LFC_WARP_WIDTH;
  return left < LFC_WARP_WIDTH ? left : LFC_WARP_WIDTH;
}

template <class T>
[[gnu::noinline]] T shuffleXor(T value, unsigned laneMask, int line) {
  unsigned lanes = lanesOfWarp(running.thread.x);
  struct Operands {
    unsigned partner;
    T offered, received;
  } own{running.thread.x % LFC_WARP_WIDTH ^ laneMask, value, value};
  if (own.partner >= lanes)
    fail("a shuffle reads lane %u of a warp of %u", own.partner, lanes);
  together(line, own, [](const Fiber *warp) {
    for (unsigned lane = 0, count = lanesOfWarp(running.thread.x); lane < count; ++lane) {
      auto &operands = warp[lane].operandsAs<Operands>();
      operands.received = warp[operands.partner].template operandsAs<Operands>().offered;
    }
  });
  return own.received;
}

[[noreturn, gnu::cold, gnu::noinline]] inline void failBounds(long long index, int lanes,
                                                              long long size) {
  fail("out-of-bounds access to %d elements at index %lld of %lld", lanes, index, size);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void failAlignment(long long index, int alignment) {
  fail("misaligned access at index %lld, which needs %d bytes", index, alignment);
}

//===-- Scheduling --===//

static void fiberMain() {
  running.kernel->body(running.arguments);
  stopAt(finished);
}

/// The position-th of `count` things to run.
static unsigned inTurn(unsigned position, unsigned count) {
  return running.block.x % 2 ? count - 1 - position : position;
}

static const char *describe(Stop stop) {
  return stop == finished ? "has finished"
         : stop < 0       ? "waits at a shuffle or an MMA"
                          : "waits at a barrier";
}

static void expectSameStop(unsigned thread, unsigned other) {
  const Fiber *fibers = running.processor->fibers;
  if (fibers[thread].stop == fibers[other].stop)
    return;
  running.thread.x = thread;
  fail("divergence: it %s, while thread %u %s elsewhere", describe(fibers[thread].stop), other,
       describe(fibers[other].stop));
}

/// Runs the warp that starts at thread `first` to a barrier or its end.
static void runWarp(unsigned first) {
  Multiprocessor &processor = *running.processor;
  unsigned lanes = lanesOfWarp(first);
  Fiber *warp = processor.fibers + first;
  for (;;) {
    for (unsigned position = 0; position < lanes; ++position) {
      running.thread.x = first + inTurn(position, lanes);
      switchContext(processor.scheduler, processor.fibers[running.thread.x].context);
    }
    for (unsigned lane = 1; lane < lanes; ++lane)
      expectSameStop(first + lane, first);
    if (warp->stop >= 0)
      return;
    warp->instruction(warp);
  }
}

static void runFibers() {
  Multiprocessor &processor = *running.processor;
  unsigned threads = running.kernel->threads;
  unsigned warps = (threads + LFC_WARP_WIDTH - 1) / LFC_WARP_WIDTH;
  for (unsigned thread = 0; thread < threads; ++thread)
    makeContext(processor.fibers[thread].context, processor.stacks[thread], stackBytes, fiberMain);
  do {
    for (unsigned position = 0; position < warps; ++position)
      runWarp(inTurn(position, warps) * LFC_WARP_WIDTH);
    for (unsigned warp = 1; warp < warps; ++warp)
      expectSameStop(warp * LFC_WARP_WIDTH, 0);
  } while (processor.fibers[0].stop != finished);
}

static void runLoop() {
  const Kernel &kernel = *running.kernel;
  for (unsigned position = 0; position < kernel.threads; ++position) {
    running.thread.x = inTurn(position, kernel.threads);
    kernel.body(running.arguments);
  }
}

/// Runs blocks [begin, end). Several host threads may call it at once.
[[gnu::noinline]] static void launch(const Kernel &kernel, void *const *arguments, long long begin,
                                     long long end) {
  running = {&kernel, arguments, nullptr, {}, {}};
  if (begin < 0 || end > kernel.blocks)
    fail("blocks [%lld, %lld) are outside its grid of %u", begin, end, kernel.blocks);
  running.processor = pool.take();
  for (long long block = begin; block < end; ++block) {
    running.block.x = static_cast<unsigned>(block);
    __builtin_memset(running.processor->shared, 0xFF, kernel.sharedBytes);
    kernel.cooperates ? runFibers() : runLoop();
  }
  pool.giveBack(running.processor);
}

} // namespace lfc::emulation

//===-- CUDA's names, and the prelude's hooks --===//

#define threadIdx (::lfc::emulation::running.thread)
#define blockIdx (::lfc::emulation::running.block)
#define __syncthreads() ::lfc::emulation::stopAt(__LINE__)
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __float_as_uint(value) __builtin_bit_cast(unsigned, float(value))
#define __umulhi(a, b) unsigned(1ULL * (a) * (b) >> 32)
#define rsqrtf(x) (1 / __builtin_sqrtf(x))
#define sqrtf __builtin_sqrtf
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define logf __builtin_logf
#define tanhf __builtin_tanhf
#define erff __builtin_erff
#define sinf __builtin_sinf
#define cosf __builtin_cosf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf

#define LFC_EMULATED
#define LFC_KERNEL(threads) static void
#define LFC_INLINE [[gnu::always_inline]] static inline
#define LFC_SHARED(Type, name)                                                                     \
  Type &name = *reinterpret_cast<Type *>(::lfc::emulation::running.processor->shared)
#define LFC_SHUFFLE_XOR(value, mask) ::lfc::emulation::shuffleXor(value, mask, __LINE__)
#define LFC_CHECK_ACCESS(first, size, index, lanes, alignment)                                     \
  if ((size) < (lanes) || (index) > (size) - (lanes))                                              \
    ::lfc::emulation::failBounds(index, lanes, size);                                              \
  if ((alignment) > sizeof(*(first)) && reinterpret_cast<size_t>((first) + (index)) % (alignment)) \
  ::lfc::emulation::failAlignment(index, alignment)
