#include "tools/lib/report/inspect/Inspect.h"
#include "tools/lib/report/pages/Figures.h"

#include <span>

namespace lfc::inspect {
using pages::formatBytes;
namespace {

constexpr size_t holdingsInTable = 6;

class TextTable {
public:
  void row(std::string_view label, std::string_view value) {
    text += fmt::format("{:<15} {}\n", label, value);
  }
  void rows(const LabelledValues &all) {
    for (const auto &[label, value] : all)
      row(label, value);
  }
  void bytesRow(std::string_view label, uint64_t bytes, std::string_view more = "") {
    row(label, fmt::format("{:>10}{}", formatBytes(bytes), more));
  }

  std::string text;
};

void addRank(TextTable &table, const RankFacts &rank) {
  const schema::Program &program = rank.program;
  table.bytesRow("peak memory", program.arena_bytes());
  for (const schema::MemoryUse *use : *program.memory())
    table.bytesRow(
        "  " + use->kind()->str(), use->bytes(),
        fmt::format(" {:5.1f}%", 100.0 * double(use->bytes()) / double(program.arena_bytes())));
  if (program.communicator_bytes() > 0)
    table.bytesRow("communicators", program.communicator_bytes(), " more, at most");
  if (program.host_bytes() > 0)
    table.bytesRow("host memory", program.host_bytes(),
                   fmt::format(", with {} copied a step", formatBytes(rank.commands.copiedBytes)));
  if (!rank.peakPlace.empty())
    table.row("the peak is at", rank.peakPlace);
  const char *label = "alive there";
  for (const Holding &each :
       std::span(rank.atPeak).first(std::min(rank.atPeak.size(), holdingsInTable)))
    table.bytesRow(std::exchange(label, ""), each.bytes,
                   fmt::format(" {} of {} ({})", each.kind, each.madeBy, each.tensors));
  table.row("arithmetic", fmt::format("{:.3g} FLOP a step", rank.commands.flops));
  label = "sent a step";
  for (const costs::Traffic &traffic : rank.traffic)
    table.bytesRow(std::exchange(label, ""), traffic.bytes,
                   fmt::format(" {}, {}", traffic.channel, traffic.kind));
}

void addPrediction(TextTable &table, const Facts &facts) {
  double step = facts.prediction.stepSeconds();
  table.row("predicted step",
            fmt::format("{:>10}, or {} tokens/s a device{}", pages::formatSeconds(step),
                        pages::formatRate(facts.tokensPerSecond / facts.devices),
                        facts.mfu ? fmt::format(" at {:.0f}% MFU", 100 * *facts.mfu) : ""));
  for (const auto &[part, seconds] : facts.spending())
    table.row("  " + part,
              fmt::format("{:>10} {:5.1f}%", pages::formatSeconds(seconds), 100 * seconds / step));
  const char *label = "it assumes";
  for (const std::string &sentence : facts.assumptions)
    table.row(std::exchange(label, ""), sentence);
}

} // namespace

std::string describeAsTable(const Facts &facts) {
  TextTable table;
  table.rows(facts.setting());
  if (facts.ranks.size() == 1) {
    addRank(table, facts.fullest());
  } else {
    table.row("peak memory",
              formatBytes(facts.fullest().program.arena_bytes()) + " on the fullest rank");
    table.row("idle share", pages::formatShare(facts.idleShare));
  }
  table.rows(facts.contents());
  addPrediction(table, facts);
  for (size_t rank = 0; facts.ranks.size() > 1 && rank < facts.ranks.size(); ++rank) {
    table.text += fmt::format("\npipeline rank {}\n", rank);
    addRank(table, facts.ranks[rank]);
  }
  return table.text;
}

} // namespace lfc::inspect
