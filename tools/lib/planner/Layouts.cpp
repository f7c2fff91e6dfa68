#include "tools/lib/planner/Layouts.h"

#include <fmt/ranges.h>

namespace lfc::plan {
namespace {

/// Beyond these nothing is gained, or the compile time is out of proportion.
constexpr int64_t mostTensorRanks = 64, mostRingRanks = 8, mostUlyssesRanks = 64,
                  mostSequences = 256;

std::vector<int64_t> divisorsUpTo(int64_t number, int64_t most) {
  std::vector<int64_t> divisors;
  for (int64_t divisor = 1; divisor <= std::min(number, most); ++divisor)
    if (number % divisor == 0)
      divisors.push_back(divisor);
  return divisors;
}

/// Grows the list of layouts by one key at a time.
class Enumeration {
public:
  explicit Enumeration(const Problem &problem)
      : problem(problem), layouts{{problem.options.parallel, problem.options.microBatchSize}} {}

  /// `choices` gives a layout's values for a key of `parallel`, unless that is pinned.
  template <typename Value>
  void vary(
      std::string_view key, Value Parallelism::*field,
      const std::function<std::vector<std::type_identity_t<Value>>(const Parallelism &)> &choices) {
    if (!problem.pins(key))
      expand([&](Layout &layout, auto keep) {
        for (const auto &value : choices(layout.parallel)) {
          layout.parallel.*field = value;
          keep();
        }
      });
  }

  /// `visit(layout, keep)` may change the layout and keep it any number of times.
  void expand(const auto &visit) {
    for (Layout &layout : std::exchange(layouts, {}))
      visit(layout, [&] { layouts.push_back(layout); });
  }

  const Problem &problem;
  std::vector<Layout> layouts;
};

void chooseDegrees(Enumeration &all) {
  const Problem &problem = all.problem;
  int64_t devices = problem.devices;
  all.vary("parallel.tp", &Parallelism::tp,
           [&](const Parallelism &) { return divisorsUpTo(devices, mostTensorRanks); });
  all.vary("parallel.cp", &Parallelism::cp,
           [&](const Parallelism &p) { return divisorsUpTo(devices / p.tp, mostUlyssesRanks); });
  all.vary("parallel.pp", &Parallelism::pp, [&](const Parallelism &p) {
    return divisorsUpTo(devices / p.tp / p.cp, problem.model.layers + 2);
  });
  all.vary("parallel.dp", &Parallelism::dp, [&](const Parallelism &p) {
    return std::vector{std::max<int64_t>(1, devices / p.ranks())};
  });
  // A key that was set must have something to act on.
  std::erase_if(all.layouts, [&](const Layout &layout) {
    const Parallelism &p = layout.parallel;
    return p.ranks() != devices || problem.options.globalBatchSize % p.dp != 0 ||
           (!problem.pins("parallel.pp") && p.pp == 1 && (p.schedule != "1f1b" || p.chunks > 1)) ||
           (!problem.pins("parallel.cp") && p.cp == 1 && (p.cpMode != "ring" || p.cpWindow > 0)) ||
           (!problem.pins("parallel.tp") && p.tp == 1 && p.tpSlices > 1);
  });
  all.vary("parallel.ep", &Parallelism::ep, [&](const Parallelism &p) {
    int64_t experts = std::max<int64_t>(1, problem.model.experts);
    return divisorsUpTo(std::gcd(experts, p.dp * p.cp * p.tp), experts);
  });
}

void chooseOtherKeys(Enumeration &all) {
  using Words = std::vector<std::string>;
  using Counts = std::vector<int64_t>;
  const Problem &problem = all.problem;
  int64_t layers = problem.model.layers;
  all.vary("parallel.cp_mode", &Parallelism::cpMode, [&](const Parallelism &p) {
    return p.cp == 1                                              ? Words{"ring"}
           : p.cp <= mostRingRanks || problem.pins("parallel.cp") ? Words{"ulysses", "ring"}
                                                                  : Words{"ulysses"};
  });
  all.vary("parallel.sequence", &Parallelism::sequence, [&](const Parallelism &p) {
    return std::vector{p.tp == 1 || problem.options.seqLength % (p.tp * p.cp) == 0};
  });
  all.vary("parallel.schedule", &Parallelism::schedule, [&](const Parallelism &p) {
    return p.chunks > 1        ? Words{"interleaved"}
           : p.pp == 1         ? Words{"1f1b"}
           : 2 * p.pp > layers ? Words{"1f1b", "zero-bubble"}
                               : Words{"1f1b", "interleaved", "zero-bubble", "dualpipev"};
  });
  all.vary("parallel.chunks", &Parallelism::chunks, [&](const Parallelism &p) {
    Counts counts = p.schedule == "interleaved" ? Counts{2, 3, 4, 5, 8} : Counts{1};
    std::erase_if(counts, [&](int64_t count) { return count > 2 && count * p.pp > layers + 2; });
    return counts;
  });
  all.expand([&](Layout &layout, auto keep) {
    int64_t sequences = problem.options.globalBatchSize / layout.parallel.dp;
    bool isPinned = problem.pins("micro_batch_size");
    for (int64_t size :
         isPinned ? Counts{layout.microBatchSize} : divisorsUpTo(sequences, mostSequences))
      if (sequences % size == 0 && problem.model.findConflict(layout.parallel, size).empty()) {
        layout.microBatchSize = size;
        keep();
      }
  });
  all.vary("parallel.zero", &Parallelism::zero,
           [](const Parallelism &p) { return p.dp * p.cp > 1 ? Counts{1, 2, 3} : Counts{1}; });
}

} // namespace

CompileOptions Problem::optionsFor(const Layout &layout) const {
  CompileOptions own = options;
  own.parallel = layout.parallel;
  own.microBatchSize = layout.microBatchSize;
  own.choosesMicroBatch = false;
  own.recompute = layout.recompute;
  return own;
}

std::vector<Layout> layoutsFor(const Problem &problem) {
  Enumeration all(problem);
  chooseDegrees(all);
  chooseOtherKeys(all);
  // With one micro-batch, stage 1 keeps no whole gradients either.
  if (!problem.pins("parallel.zero"))
    std::erase_if(all.layouts, [&](const Layout &layout) {
      return layout.parallel.zero == 2 && problem.microBatchesOf(layout) == 1;
    });
  return std::move(all.layouts);
}

std::string obstacleTo(const Problem &problem) {
  if (int64_t ranks = problem.options.parallel.ranks(); problem.devices % ranks != 0)
    return fmt::format("the degrees that are set come to {} ranks, which must divide the devices",
                       ranks);
  Enumeration all(problem);
  chooseDegrees(all);
  int64_t sequences = problem.pins("micro_batch_size") ? problem.options.microBatchSize : 1;
  if (!all.layouts.empty()) {
    Parallelism p = all.layouts.front().parallel;
    if (p.chunks > 1 && !problem.pins("parallel.schedule"))
      p.schedule = "interleaved";
    if (!p.layers.empty() && !problem.pins("parallel.pp"))
      p.pp = std::ssize(p.layers) / p.chunks;
    if (std::string clash = problem.model.findConflict(p, sequences); !clash.empty())
      return fmt::format("with dp={} tp={} pp={} cp={}, for one, {}", p.dp, p.tp, p.pp, p.cp,
                         clash);
  }
  return fmt::format("none divides the model, seq_length and global_batch_size ({}) as "
                     "docs/parallelism.md says",
                     problem.options.globalBatchSize);
}

std::vector<Layout> memoryOptionsOf(const Layout &layout, const Problem &problem) {
  std::vector<std::string> modes = {"none", "selective", "full"};
  if (problem.options.recompute != "auto" && problem.pins("recompute"))
    modes = {problem.options.recompute};
  bool reserves = layout.parallel.ep > 1 && !layout.parallel.epReserve;
  std::vector<Layout> options;
  for (const std::string &mode : modes) {
    Layout option = layout;
    option.recompute = mode;
    // As in compiling, room for any routing goes before anything is recomputed.
    if (reserves && options.empty() && layout.parallel.ep > 2) {
      option.parallel.epReserve = 0;
      options.push_back(option);
    }
    if (reserves)
      option.parallel.epReserve = 2;
    options.push_back(option);
  }
  return options;
}

std::vector<std::string> overridesFor(const Layout &layout) {
  const auto &[dp, zero, tp, sequence, tpY, tpSlices, pp, schedule, chunks, layers, cp, cpMode,
               cpWindow, ep, epReserve] = layout.parallel;
  const Parallelism usual;
  std::vector<std::string> overrides;
  auto add = [&](std::string_view key, const auto &value, const auto &otherwise) {
    if (value != otherwise)
      overrides.push_back(fmt::format("parallel.{}={}", key, value));
  };
  add("dp", dp, usual.dp);
  add("zero", zero, usual.zero);
  add("tp", tp, usual.tp);
  add("sequence", sequence, usual.sequence);
  add("tp_y", tpY, usual.tpY);
  add("tp_slices", tpSlices, usual.tpSlices);
  add("pp", pp, usual.pp);
  add("schedule", schedule, usual.schedule);
  add("chunks", chunks, usual.chunks);
  add("layers", fmt::format("[{}]", fmt::join(layers, ",")), "[]");
  add("cp", cp, usual.cp);
  add("cp_mode", cpMode, usual.cpMode);
  add("cp_window", cpWindow, usual.cpWindow);
  add("ep", ep, usual.ep);
  add("ep_reserve",
      !epReserve        ? "auto"
      : *epReserve == 0 ? "all"
                        : fmt::to_string(*epReserve),
      "auto");
  overrides.push_back(fmt::format("micro_batch_size={}", layout.microBatchSize));
  overrides.push_back("recompute=" + layout.recompute);
  return overrides;
}

} // namespace lfc::plan
