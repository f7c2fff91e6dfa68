#include "passes/Passes.h"
#include <map>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_VERIFYMEMORY
#include "passes/Passes.h.inc"

namespace {

/// The ranges of memory that are in use.
class Occupancy {
public:
  template <typename Op>
  LogicalResult take(Op op, int64_t bytes) {
    std::optional<int64_t> offset = op.getOffset();
    if (!offset || *offset % exec::arenaAlignment != 0)
      return op->emitOpError() << "needs an offset that is a multiple of " << exec::arenaAlignment;
    if (op.getHost() != (*offset >= exec::hostBase))
      return op->emitOpError() << "needs an offset from " << exec::hostBase
                               << " on if it is on the host, and only then";
    auto after = owners.lower_bound(*offset + bytes);
    if (after != owners.begin() && std::prev(after)->second.end > *offset) {
      auto &[start, owner] = *std::prev(after);
      InFlightDiagnostic error = op->emitOpError()
                                 << "takes bytes " << *offset << " to " << *offset + bytes
                                 << " while " << start << " to " << owner.end << " are in use";
      error.attachNote(owner.op->getLoc()) << "by this";
      return error;
    }
    owners[*offset] = {*offset + bytes, op};
    return success();
  }

  void release(int64_t offset) { owners.erase(offset); }

private:
  struct Owner {
    int64_t end;
    Operation *op;
  };
  std::map<int64_t, Owner> owners;
};

LogicalResult verifyTask(func::FuncOp task, Occupancy occupancy) {
  std::multimap<int64_t, int64_t> offsetsByLastUse;
  for (exec::Lifetime &lifetime : exec::lifetimesOf(task)) {
    while (!offsetsByLastUse.empty() && offsetsByLastUse.begin()->first < lifetime.first)
      occupancy.release(offsetsByLastUse.extract(offsetsByLastUse.begin()).mapped());
    if (failed(occupancy.take(lifetime.alloc, lifetime.bytes)))
      return failure();
    offsetsByLastUse.emplace(lifetime.last, *lifetime.alloc.getOffset());
  }
  return success();
}

struct VerifyMemory : impl::VerifyMemoryBase<VerifyMemory> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    for (const exec::Program &program : exec::programsOf(getOperation())) {
      Occupancy buffers, withoutCaches;
      DenseSet<StringRef> caches;
      for (exec::BufferOp buffer : program.buffers) {
        if (failed(buffers.take(buffer, buffer.getTotalBytes())))
          return signalPassFailure();
        if (buffer.getKind() == MemoryKind::Cache)
          caches.insert(buffer.getSymName());
        else
          std::ignore = withoutCaches.take(buffer, buffer.getTotalBytes());
      }
      for (func::FuncOp task : program.tasks) {
        for (auto address : task.getOps<exec::AddressOp>())
          if (!program.keepsCaches(task) && caches.contains(address.getBuffer())) {
            address.emitOpError() << "is of a cache, whose place this task's temporaries take";
            return signalPassFailure();
          }
        if (failed(verifyTask(task, program.keepsCaches(task) ? buffers : withoutCaches)))
          return signalPassFailure();
      }
    }
  }
};

} // namespace
} // namespace lfc::passes
