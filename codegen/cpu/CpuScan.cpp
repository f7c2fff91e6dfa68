// A scan or a delta rule as its recurrence, in f32. A CPU has no tensor cores, so the matmuls of a
// chunked form would be as much arithmetic as this, and a decay for each channel several times
// more.
//
// A work item takes a *strip* of one head's state through all tokens. The strip stays in the first
// cache, and each token makes one pass over it. Its lanes never meet:
//
//   stage    dense f32 copies of what the passes repeat along the lanes, and the decays
//   values   lanes are a value's channels. Forward, they give the outputs, or for a gradient the
//            updates: step x (value - what a delta rule's key reads). Backward, they give d_value
//   keys     lanes are a key's channels. Forward, they give d_query, and backward d_key
//   finish   sums over a group's heads, and over channels
//
// The gradient of log_decay[u] is that of u + 1, plus query . d_query and key . d_key of what token
// u reads, less key . d_key of what it writes. Those terms cancel, so at the start of each chunk
// the sum is replaced by the exact state . d_state.

#include "codegen/cpu/CpuScan.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numeric>

using namespace mlir;

namespace lfc::codegen {
namespace {

/// A dimension as strips. Two vectors give the multipliers enough independent sums.
struct Strips {
  Strips(int64_t size, const HostDescription &host)
      : lanes(std::gcd(size, host.vectorBytes / 4)), vectors(size / lanes % 2 == 0 ? 2 : 1),
        width(lanes * vectors), count(size / width) {}

  int64_t lanes, vectors, width, count;
};

/// A dense array of [batch, heads or groups, rows, columns] in the workspace.
struct Buffer {
  int64_t first = 0, heads = 0, rows = 0, columns = 0;
};

struct CpuScanPlan : ScanProblem {
  CpuScanPlan(const ScanProblem &problem, const HostDescription &host)
      : ScanProblem(problem), ofValues(headSize, host), ofKeys(stateSize, host),
        tokens(std::clamp<int64_t>(chunk, 16, 64)) {
    queries = add(groups, length, stateSize);
    keys = add(groups, length, stateSize);
    decays = add(heads, length, decaysByChannel() ? stateSize : 1);
    if (!isGradient())
      return;
    for (Buffer *each : {&dOutputs, &updates, &errors})
      *each = add(heads, length, headSize);
    for (Buffer *each : {&dQueries, &dKeys, &dDecays})
      *each = add(heads * ofKeys.count, length, ofKeys.width);
    dSteps = add(heads * ofValues.count, length, 1);
    states = add(heads * ofKeys.count, ceilDiv(length, tokens) * headSize, ofKeys.width);
  }

  Strips ofValues, ofKeys;
  int64_t tokens; ///< of a chunk
  Buffer queries, keys, decays, dOutputs, updates;
  Buffer errors; ///< which the backward pass replaces with minus d_value
  /// These have each strip for a head. `states` are those that the chunks begin with.
  Buffer dQueries, dKeys, dDecays, dSteps, states;
  int64_t workspaceFloats = 0;

private:
  Buffer add(int64_t count, int64_t rows, int64_t columns) {
    constexpr int64_t lineFloats = 16;
    Buffer buffer{workspaceFloats, count, rows, columns};
    workspaceFloats += ceilDiv(batch * count * rows * columns, lineFloats) * lineFloats;
    return buffer;
  }
};

/// Opens a kernel before `ScanArguments` takes its arguments.
class CpuScanFunction : public ExprBuilder {
public:
  CpuScanFunction(ModuleOp module, Location location, const Twine &name, const CpuScanPlan &plan)
      : ExprBuilder(location) {
    auto types = llvm::map_to_vector(plan.types.present(), flatten);
    types.push_back(MemRefType::get(plan.workspaceFloats, opBuilder.getF32Type()));
    ImplicitLocOpBuilder b(location, location.getContext());
    function = beginCpuKernel(b, module, name.str(), types);
    arguments = function.getArguments();
    opBuilder.restoreInsertionPoint(b.saveInsertionPoint());
  }

  func::FuncOp function;
};

class CpuScanKernel : public CpuScanFunction {
public:
  CpuScanKernel(ModuleOp module, Location location, const Twine &name, const CpuScanPlan &plan)
      : CpuScanFunction(module, location, name, plan), plan(plan), at(*this, plan),
        workspace(nextArgument()) {}

  CpuKernel stage() {
    return forEachToken([&](Expr token) {
      forEach(plan.groups, [&](Expr group) {
        copyRow(at.query, plan.queries, group, token, plan.ofKeys.lanes);
        copyRow(at.key, plan.keys, group, token, plan.ofKeys.lanes);
      });
      forEach(plan.heads, [&](Expr head) {
        auto decayOf = [&](Expr log) {
          Expr decay = fastExp(log);
          return at.positions ? select(at.positions.load({sequence, token}) == 0, 0.0F, decay)
                              : decay;
        };
        if (plan.decaysByChannel())
          copyRow(at.logDecay, plan.decays, head, token, plan.ofKeys.lanes, decayOf);
        else
          store(workspace, indexIn(plan.decays, head, token),
                decayOf(at.logDecay.load({sequence, token, head})));
        if (plan.isGradient())
          copyRow(at.output, plan.dOutputs, head, token, plan.ofValues.lanes);
      });
    });
  }

  CpuKernel values() {
    return forEachStrip(plan.ofValues, plan.stateSize, [&] {
      valuesForward();
      if (plan.isGradient())
        valuesBackward();
    });
  }

  CpuKernel keys() {
    return forEachStrip(plan.ofKeys, plan.headSize, [&] {
      keysForward();
      keysBackward();
    });
  }

  CpuKernel finish() {
    return forEachToken([&](Expr token) {
      forEach(plan.groups, [&](Expr group) {
        sumHeads(plan.dQueries, at.dQuery, token, group, plan.headsInGroup);
        sumHeads(plan.dKeys, at.dKey, token, group, plan.headsInGroup);
      });
      forEach(plan.heads, [&](Expr head) { finishHead(token, head); });
    });
  }

private:
  //===-- Work items --===//

  CpuKernel forEachItem(int64_t perSequence, function_ref<void(Expr)> body) {
    auto bound = [&] { return toIndex({*this, nextArgument()}); };
    Expr begin = bound(), end = bound();
    loop(begin, end, 1, {}, [&](Expr item) {
      sequence = item / perSequence;
      body(item % perSequence);
    });
    return {function, plan.batch * perSequence};
  }

  CpuKernel forEachToken(function_ref<void(Expr)> body) {
    return forEachItem(plan.length,
                       [&](Expr token) { when(token < at.realTokens, [&] { body(token); }); });
  }

  CpuKernel forEachStrip(const Strips &own, int64_t rows, function_ref<void()> body) {
    strips = &own;
    stateRows = rows;
    state = memref::AllocaOp::create(opBuilder, loc,
                                     MemRefType::get(rows * own.width, opBuilder.getF32Type()),
                                     opBuilder.getI64IntegerAttr(64));
    return forEachItem(plan.heads * own.count, [&](Expr item) {
      strip = item;
      ownHead = item / own.count;
      ownGroup = ownHead / plan.headsInGroup;
      firstLane = item % own.count * own.width;
      when(0 < at.realTokens, body);
    });
  }

  void forEach(int64_t count, function_ref<void(Expr)> body) { loop(0, count, 1, {}, body); }

  //===-- Memory --===//

  Expr indexIn(const Buffer &buffer, Expr head, Expr row, Expr column = 0) {
    return ((sequence * buffer.heads + head) * buffer.rows + row) * buffer.columns + column +
           buffer.first;
  }

  Expr loadLanes(Value array, Expr index, int64_t lanes) {
    return widen(create<vector::LoadOp>(VectorType::get(lanes, getElementTypeOrSelf(array)), array,
                                        index.emit(*this)));
  }
  void storeLanes(Value array, Expr index, Expr value) {
    vector::StoreOp::create(opBuilder, loc, storable(array, value), array, index.emit(*this));
  }
  Expr zeros(int64_t lanes) {
    return create<arith::ConstantOp>(
        opBuilder.getZeroAttr(VectorType::get(lanes, opBuilder.getF32Type())));
  }
  Expr sumOfLanes(Expr x) {
    return create<vector::ReductionOp>(vector::CombiningKind::ADD, x.emit(*this));
  }

  void copyRow(const StridedArray &from, const Buffer &to, Expr head, Expr token, int64_t lanes,
               function_ref<Expr(Expr)> change = nullptr) {
    loop(0, to.columns, lanes, {}, [&](Expr column) {
      Expr x = loadLanes(from.array, from.indexOf({sequence, token, head, column}), lanes);
      storeLanes(workspace, indexIn(to, head, token, column), change ? change(x) : x);
    });
  }

  //===-- A strip's vectors --===//

  Exprs eachVector(function_ref<Expr(int64_t)> body) const {
    return llvm::map_to_vector(llvm::seq(strips->vectors), body);
  }
  Exprs zeroStrip() {
    return eachVector([&](int64_t) { return zeros(strips->lanes); });
  }
  Exprs loadStrip(Value array, Expr index) {
    return eachVector(
        [&](int64_t v) { return loadLanes(array, index + v * strips->lanes, strips->lanes); });
  }
  void storeStrip(Value array, Expr index, const Exprs &values) {
    for (auto [v, value] : llvm::enumerate(values))
      storeLanes(array, index + v * strips->lanes, value);
  }
  /// Where this strip's lanes lie in a token's row.
  Expr lanesOf(const StridedArray &tensor, Expr token) const {
    return tensor.indexOf({sequence, token, ownHead, firstLane});
  }
  Expr lanesOf(const Buffer &buffer, Expr head, Expr token) {
    return indexIn(buffer, head, token, firstLane);
  }
  Exprs times(const Exprs &x, Expr factor) const {
    return eachVector([&](int64_t v) { return x[v] * factor; });
  }
  Exprs stepped(const Exprs &x, Expr token) const {
    return at.step ? times(x, at.step.load({sequence, token, ownHead})) : x;
  }
  Exprs withSkip(const Exprs &x, const StridedArray &skipped, Expr token) {
    if (!at.skip)
      return x;
    Exprs own = loadStrip(skipped.array, lanesOf(skipped, token));
    Expr skip = at.skip.load({sequence, token, ownHead});
    return eachVector([&](int64_t v) { return multiplyAdd(own[v], skip, x[v]); });
  }

  //===-- Passes over the state --===//

  /// A row of the strip. Each method takes the row's own element of what starts at `first`.
  struct Row {
    /// The state takes in an outer product.
    void add(Expr first, const Exprs &lanes) {
      Expr own = k.load(k.workspace, first + number);
      values = k.eachVector([&](int64_t v) { return multiplyAdd(lanes[v], own, values[v]); });
    }
    void read(Expr first, Exprs &sums) const {
      Expr own = k.load(k.workspace, first + number);
      sums = k.eachVector([&](int64_t v) { return multiplyAdd(values[v], own, sums[v]); });
    }
    void scale(const Exprs &factors) {
      values = k.eachVector([&](int64_t v) { return values[v] * factors[v]; });
    }

    CpuScanKernel &k;
    Expr number;
    Exprs values;
  };

  void pass(ArrayRef<Exprs *> sums, function_ref<void(Row &)> body) {
    loop(0, stateRows, 1, sums, [&](Expr number) {
      Row row{*this, number, loadStrip(state, number * strips->width)};
      body(row);
      storeStrip(state, number * strips->width, row.values);
    });
  }

  void clearState() {
    pass({}, [&](Row &row) { row.values = zeroStrip(); });
  }

  /// A token's decay for a row, where rows are a key's channels.
  std::function<Exprs(const Row &)> decaysOfRows(Expr token) {
    Expr first = indexIn(plan.decays, ownHead, token), all = load(workspace, first);
    return [=, this](const Row &row) {
      return Exprs(strips->vectors,
                   plan.decaysByChannel() ? load(workspace, first + row.number) : all);
    };
  }

  /// And where lanes are.
  Exprs decaysOfLanes(Expr token) {
    if (plan.decaysByChannel())
      return loadStrip(workspace, lanesOf(plan.decays, ownHead, token));
    return Exprs(strips->vectors, load(workspace, indexIn(plan.decays, ownHead, token)));
  }

  /// An update needs the whole strip to have been read, so each pass writes one token and reads for
  /// the next.
  void valuesForward() {
    clearState();
    Exprs update = zeroStrip();
    loop(0, at.realTokens + 1, 1, {&update}, [&](Expr round) {
      Expr last = max(round, 1) - 1, next = min(round, at.realTokens - 1);
      Exprs output = zeroStrip(), known = zeroStrip();
      auto decays = decaysOfRows(next);
      pass({&output, &known}, [&](Row &row) {
        row.add(indexIn(plan.keys, ownGroup, last), update);
        if (!plan.isGradient())
          row.read(indexIn(plan.queries, ownGroup, last), output);
        row.scale(decays(row));
        if (plan.isDelta)
          row.read(indexIn(plan.keys, ownGroup, next), known);
      });
      Exprs value = loadStrip(at.value.array, lanesOf(at.value, next));
      Exprs error = eachVector([&](int64_t v) { return value[v] - known[v]; });
      update = stepped(error, next);
      if (!plan.isGradient()) // the first round's is written again
        return storeStrip(at.output.array, lanesOf(at.output, last),
                          withSkip(output, at.value, last));
      when(round < at.realTokens, [&] {
        storeStrip(workspace, lanesOf(plan.errors, ownHead, next), error);
        storeStrip(workspace, lanesOf(plan.updates, ownHead, next), update);
      });
    });
  }

  void valuesBackward() {
    clearState();
    Exprs erased = zeroStrip();
    loop(0, at.realTokens, 1, {&erased}, [&](Expr round) {
      Expr token = at.realTokens - 1 - round, later = min(token + 1, at.realTokens - 1);
      Exprs dOutput = loadStrip(workspace, lanesOf(plan.dOutputs, ownHead, token));
      Exprs dUpdate = zeroStrip();
      auto decays = decaysOfRows(later);
      pass({&dUpdate}, [&](Row &row) {
        if (plan.isDelta)
          row.add(indexIn(plan.keys, ownGroup, later), erased);
        row.scale(decays(row));
        row.add(indexIn(plan.queries, ownGroup, token), dOutput);
        row.read(indexIn(plan.keys, ownGroup, token), dUpdate);
      });
      Expr place = lanesOf(plan.errors, ownHead, token), dStep = zeros(strips->lanes);
      for (auto [error, gradient] : llvm::zip_equal(loadStrip(workspace, place), dUpdate))
        dStep = multiplyAdd(error, gradient, dStep);
      store(workspace, indexIn(plan.dSteps, strip, token), sumOfLanes(dStep));
      Exprs dValue = stepped(dUpdate, token);
      storeStrip(at.dValue.array, lanesOf(at.dValue, token), withSkip(dValue, at.output, token));
      erased = times(dValue, -1.0F);
      storeStrip(workspace, place, erased);
    });
  }

  /// Of the state that this token's chunk begins with.
  Expr savedRow(Expr token, const Row &row) {
    return indexIn(plan.states, strip, token / plan.tokens * stateRows + row.number);
  }

  void keysForward() {
    clearState();
    loop(0, at.realTokens, 1, {}, [&](Expr token) {
      when(token % plan.tokens == 0, [&] {
        pass({}, [&](Row &row) { storeStrip(workspace, savedRow(token, row), row.values); });
      });
      Exprs query = loadStrip(workspace, lanesOf(plan.queries, ownGroup, token));
      Exprs key = loadStrip(workspace, lanesOf(plan.keys, ownGroup, token));
      Exprs decays = decaysOfLanes(token), dQuery = zeroStrip(), dKey = zeroStrip();
      pass({&dQuery, &dKey}, [&](Row &row) {
        row.scale(decays);
        if (plan.isDelta)
          row.read(indexIn(plan.errors, ownHead, token), dKey);
        row.add(indexIn(plan.updates, ownHead, token), key);
        row.read(indexIn(plan.dOutputs, ownHead, token), dQuery);
      });
      storeStrip(workspace, indexIn(plan.dQueries, strip, token), dQuery);
      storeStrip(workspace, indexIn(plan.dKeys, strip, token), dKey);
      storeStrip(workspace, indexIn(plan.dDecays, strip, token), eachVector([&](int64_t v) {
                   return multiplyAdd(query[v], dQuery[v], key[v] * dKey[v]);
                 }));
    });
  }

  void keysBackward() {
    clearState();
    Exprs dDecay = zeroStrip();
    loop(0, at.realTokens, 1, {&dDecay}, [&](Expr round) {
      Expr token = at.realTokens - 1 - round;
      Exprs query = loadStrip(workspace, lanesOf(plan.queries, ownGroup, token));
      Exprs key = loadStrip(workspace, lanesOf(plan.keys, ownGroup, token));
      Exprs decays = decaysOfLanes(token), written = zeroStrip();
      pass({&written}, [&](Row &row) {
        row.add(indexIn(plan.dOutputs, ownHead, token), query);
        row.read(indexIn(plan.updates, ownHead, token), written);
        if (plan.isDelta)
          row.add(indexIn(plan.errors, ownHead, token), key);
        row.scale(decays);
      });
      Expr ofKey = indexIn(plan.dKeys, strip, token), ofDecay = indexIn(plan.dDecays, strip, token);
      Exprs dKey = loadStrip(workspace, ofKey), read = loadStrip(workspace, ofDecay);
      storeStrip(workspace, ofKey, eachVector([&](int64_t v) { return dKey[v] + written[v]; }));
      dDecay = eachVector([&](int64_t v) {
        return select(decays[v] == 0.0F, 0.0F, dDecay[v] + (read[v] - key[v] * written[v]));
      });
      auto recomputeExactly = [&] {
        dDecay = zeroStrip();
        pass({&dDecay}, [&](Row &row) {
          Exprs saved = loadStrip(workspace, savedRow(token, row));
          dDecay = eachVector(
              [&](int64_t v) { return multiplyAdd(saved[v], row.values[v], dDecay[v]); });
        });
      };
      when(token % plan.tokens == 0, recomputeExactly, {&dDecay});
      storeStrip(workspace, ofDecay, dDecay);
    });
  }

  //===-- Sums --===//

  /// A vector of a head's channels, in a buffer that has strips for heads.
  Expr channelsOf(const Buffer &buffer, Expr head, Expr token, Expr column) {
    const Strips &own = plan.ofKeys;
    Expr index = indexIn(buffer, head * own.count + column / own.width, token, column % own.width);
    return loadLanes(workspace, index, own.lanes);
  }

  /// Over the `count` heads of this group.
  void sumHeads(const Buffer &from, const StridedArray &to, Expr token, Expr group, int64_t count) {
    loop(0, plan.stateSize, plan.ofKeys.lanes, {}, [&](Expr column) {
      Exprs sum = {zeros(plan.ofKeys.lanes)};
      loop(group * count, (group + 1) * count, 1, {&sum},
           [&](Expr head) { sum[0] = sum[0] + channelsOf(from, head, token, column); });
      storeLanes(to.array, to.indexOf({sequence, token, group, column}), sum[0]);
    });
  }

  Expr sumOver(int64_t size, int64_t lanes, function_ref<Expr(Expr)> term) {
    Exprs sum = {zeros(lanes)};
    loop(0, size, lanes, {&sum}, [&](Expr column) { sum[0] = sum[0] + term(column); });
    return sumOfLanes(sum[0]);
  }

  void finishHead(Expr token, Expr head) {
    const std::array where = {sequence, token, head};
    const int64_t lanes = plan.ofValues.lanes, count = plan.ofValues.count;
    if (plan.decaysByChannel())
      sumHeads(plan.dDecays, at.dLogDecay, token, head, 1);
    else
      at.dLogDecay.store(where, sumOver(plan.stateSize, plan.ofKeys.lanes, [&](Expr column) {
                           return channelsOf(plan.dDecays, head, token, column);
                         }));
    if (at.dStep)
      at.dStep.store(where, sumOver(count, 1, [&](Expr part) {
                       return load(workspace, indexIn(plan.dSteps, head * count + part, token));
                     }));
    if (at.dSkip)
      at.dSkip.store(where, sumOver(plan.headSize, lanes, [&](Expr column) {
                       return loadLanes(at.value.array,
                                        at.value.indexOf({sequence, token, head, column}), lanes) *
                              loadLanes(workspace, indexIn(plan.dOutputs, head, token, column),
                                        lanes);
                     }));
  }

  const CpuScanPlan &plan;
  const ScanArguments at;
  Value workspace;
  Expr sequence;

  // Of the strip that a work item has. `strip` counts those of all heads.
  const Strips *strips = nullptr;
  int64_t stateRows = 0;
  Value state;
  Expr strip, ownHead, ownGroup, firstLane;
};

} // namespace

int64_t cpuScanWorkspaceBytes(const ScanProblem &problem, const HostDescription &host) {
  return 4 * CpuScanPlan(problem, host).workspaceFloats;
}

SmallVector<CpuKernel> emitCpuScan(ModuleOp module, Location location, StringRef name,
                                   const ScanProblem &problem, const HostDescription &host) {
  const CpuScanPlan plan(problem, host);
  auto open = [&](StringRef suffix) {
    return CpuScanKernel(module, location, name + suffix, plan);
  };
  SmallVector<CpuKernel> kernels = {open("_stage").stage(), open("_values").values()};
  if (plan.isGradient())
    kernels.append({open("_keys").keys(), open("_finish").finish()});
  return kernels;
}

} // namespace lfc::codegen
