#include "tools/lib/report/inspect/Inspect.h"
#include "tools/lib/report/pages/Figures.h"

#include <fmt/ranges.h>

namespace lfc::inspect {
using pages::formatBytes;
using pages::Html;
namespace {

constexpr size_t holdingsOnPage = 12;

Html listOf(const LabelledValues &values) {
  Html rows;
  for (const auto &[label, value] : values)
    rows.add("<tr><th>{}</th><td>{}</td></tr>\n", label, value);
  return Html::of("<table>{}</table>", rows);
}

/// A row of large figures, each with a label.
Html headline(const Facts &facts) {
  Html figures;
  auto add = [&](const Html &label, const Html &value) {
    figures.add("<div>{}<b>{}</b></div>", label, value);
  };
  add("Peak memory, planned", formatBytes(facts.fullest().program.arena_bytes()));
  add("Step, predicted", pages::formatSeconds(facts.prediction.stepSeconds()));
  add("Tokens/s a device, predicted", pages::formatRate(facts.tokensPerSecond / facts.devices));
  if (facts.mfu)
    add("MFU, predicted", pages::formatShare(*facts.mfu));
  if (facts.ranks.size() > 1)
    add("Idle, predicted", pages::formatShare(facts.prediction.timeline.idleShare()));
  return Html::of("<div class=\"figures\">{}</div>\n", figures);
}

Html rankOverview(const Facts &facts) {
  constexpr double barWidth = 170;
  const schema::Program &fullest = facts.fullest().program;
  std::vector<std::string> headings = {">Rank", "", ">Peak"};
  std::vector<std::pair<size_t, std::string>> key;
  for (const schema::MemoryUse *use : *fullest.memory()) {
    headings.push_back('>' + use->kind()->str());
    key.emplace_back(key.size(), use->kind()->str());
  }
  std::vector<pages::Row> rows;
  for (const RankFacts &rank : facts.ranks) {
    pages::Row row = {std::to_string(rows.size()), {}, formatBytes(rank.program.arena_bytes())};
    Html bar;
    double x = 0;
    for (const schema::MemoryUse *use : *rank.program.memory()) {
      double width = barWidth * double(use->bytes()) / double(fullest.arena_bytes());
      bar.add(R"(<rect class="fill{}" x="{:.1f}" y="4" width="{:.1f}" height="12"/>)",
              (row.size() - 3) % pages::colourCount, x, width);
      x += width;
      row.emplace_back(formatBytes(use->bytes()));
    }
    row[1] = Html::of(R"(<svg width="{}" height="18">{}</svg>)", barWidth, bar);
    row.resize(headings.size());
    rows.push_back(std::move(row));
  }
  return Html::of("{}{}", pages::legend(key), pages::table(headings, rows));
}

Html rankDetails(const Facts &facts, size_t number) {
  const RankFacts &rank = facts.ranks[number];
  std::vector<pages::Row> alive, sent;
  uint64_t rest = 0;
  for (const Holding &each : rank.atPeak)
    if (alive.size() < holdingsOnPage)
      alive.push_back({formatBytes(each.bytes), pages::withCommas(each.tensors),
                       each.kind + (each.betweenTasks ? ", held" : ""), each.madeBy});
    else
      rest += each.bytes;
  if (rest > 0)
    alive.push_back({formatBytes(rest), "", "", "all else"});
  Html html = Html::of("<h3>Alive at the peak</h3><p>It is at {}.</p>{}", rank.peakPlace,
                       pages::table({">Bytes", ">Tensors", "Kind", "Made by"}, alive));

  sent.reserve(rank.traffic.size());
  for (const auto &[channel, kind, bytes, axes] : rank.traffic)
    sent.push_back({formatBytes(bytes), kind, fmt::to_string(fmt::join(axes, " x ")),
                    channel.substr(0, channel.rfind(" over "))});
  if (!sent.empty())
    html.add("<h3>Sent by one rank in a step</h3>{}",
             pages::table({">Bytes", "Collective", "Mesh axes", "Carries"}, sent));
  using enum Operation;
  const StepCommands &commands = rank.commands;
  uint64_t calls = commands.runsOf(Gemm, GroupedGemm, Attention, AttentionGrad);
  LabelledValues besides = {
      {"communicators", formatBytes(rank.program.communicator_bytes()) + " at most"},
      {"host memory",
       fmt::format("{}, with {} copied a step", formatBytes(rank.program.host_bytes()),
                   formatBytes(commands.copiedBytes))},
      {"a step",
       fmt::format("{:.3g} FLOP, {} launches and {} library calls", commands.flops,
                   pages::withCommas(commands.runsOf(Launch)), pages::withCommas(calls))}};
  html.add("<h3>Besides</h3>{}", listOf(besides));
  return html;
}

Html predictionDetails(const Facts &facts) {
  std::vector<pages::Row> rows;
  for (const auto &[part, seconds] : facts.spending())
    rows.push_back({part, pages::formatSeconds(seconds),
                    pages::formatShare(seconds / facts.prediction.stepSeconds())});
  Html sentences;
  for (const std::string &sentence : facts.assumptions)
    sentences.add("<li>{}</li>", sentence);
  return Html::of(R"(<div class="pair">{}<div><h3>It assumes</h3><ul>{}</ul></div></div>)",
                  pages::table({"A rank's time", ">Predicted", ">Share"}, rows), sentences);
}

} // namespace

std::string describeAsPage(const Facts &facts) {
  bool isPipeline = facts.ranks.size() > 1;
  LabelledValues all = facts.setting();
  Html body = headline(facts);
  body.add("<h2>Timeline, predicted</h2>{}", drawTimeline(facts));
  body.add("<h2>Memory{}</h2>{}",
           isPipeline ? fmt::format(" of rank {}, the fullest", facts.fullestRank) : "",
           drawMemoryCurves(facts, facts.fullestRank));
  body.add("<h2>Memory by kind</h2>{}", rankOverview(facts));
  if (!isPipeline)
    body += rankDetails(facts, 0);
  for (size_t rank = 0; isPipeline && rank < facts.ranks.size(); ++rank) {
    bool isFullest = rank == facts.fullestRank;
    body.add("<details{}><summary>Pipeline rank {}</summary>{}{}</details>\n",
             isFullest ? " open" : "", rank, isFullest ? Html() : drawMemoryCurves(facts, rank),
             rankDetails(facts, rank));
  }
  body.add("<h2>Step time, predicted</h2>{}", predictionDetails(facts));
  auto valueOf = [&](std::string_view label) {
    return std::ranges::find(all, label, &LabelledValues::value_type::first)->second;
  };
  std::string subtitle = valueOf("target") + "; " + valueOf("step");
  std::ranges::move(facts.contents(), std::back_inserter(all));
  body.add("<h2>The artifact</h2>{}<details><summary>Recipe</summary><pre>{}</pre></details>",
           listOf(all), facts.artifact.recipe()->string_view());
  return pages::page(
      fmt::format("{}, {} parameters", facts.modelType, pages::withCommas(facts.parameters)),
      subtitle, body);
}

} // namespace lfc::inspect
