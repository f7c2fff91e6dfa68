#include "tools/lib/report/pages/Html.h"

#include <array>

namespace lfc::pages {
namespace {

constexpr std::string_view style = R"css(
:root { color-scheme: light dark; --ink: #1c2430; --faint: #5b6676; --rule: #dde2e9; --paper: #fff; }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e4e8ee; --faint: #9aa5b4; --rule: #333b47; --paper: #14181e; }
}
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
       max-width: 1200px; margin: 0 auto; padding: 20px 24px 48px; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0; }
h2 { font-size: 17px; margin: 28px 0 6px; }
h3 { font-size: 14px; margin: 14px 0 2px; }
p, ul { margin: 4px 0 8px; color: var(--faint); }
pre { overflow-x: auto; }
summary { cursor: pointer; padding: 5px 0; }
table { border-collapse: collapse; margin: 6px 0; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 16px 3px 0; text-align: left; vertical-align: top;
         border-bottom: 1px solid var(--rule); }
th { color: var(--faint); font-weight: 500; white-space: nowrap; }
.right { text-align: right; white-space: nowrap; }
.figures { display: flex; flex-wrap: wrap; gap: 10px; margin-top: 14px; }
.figures div { flex: 1 1 150px; border: 1px solid var(--rule); border-radius: 6px; padding: 8px 12px;
               color: var(--faint); }
.figures b { display: block; font-size: 20px; color: var(--ink); }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(460px, 100%), 1fr));
        gap: 0 28px; }
.legend span { margin-right: 16px; }
.scroll { overflow-x: auto; min-width: 0; }
.beside { display: flex; }
.beside > svg { flex: none; }
svg { display: block; }
svg.fit { width: 100%; }
svg.swatch { display: inline; margin-right: 5px; }
svg text { font-size: 12px; fill: var(--faint); }
svg .inside { font-size: 11px; fill: #fff; text-anchor: middle; pointer-events: none; }
.grid { stroke: var(--rule); }
.limit { stroke: var(--ink); stroke-dasharray: 5 4; }
.curve { fill: none; stroke-width: 1.6; stroke-linejoin: round; }
.band { opacity: .2; }
)css";

/// They stay apart for the colour-blind, and white text can be read on each.
constexpr std::array<std::string_view, colourCount> colours = {
    "#2f6fbd", "#c8601a", "#1f8a70", "#9a4fa8", "#a88400", "#c23b57", "#737d8c", "#3f8fa8"};

} // namespace

Html::Html(std::string_view text) {
  for (char c : text)
    if (std::string_view("&<>\"'").find(c) != std::string_view::npos)
      markup += fmt::format("&#{};", static_cast<int>(c));
    else
      markup += c;
}

Html table(const std::vector<std::string> &headings, const std::vector<Row> &rows) {
  auto sideOf = [&](size_t column) { return headings[column].starts_with('>') ? "right" : "left"; };
  Html head, body;
  for (size_t column = 0; column < headings.size(); ++column)
    head.add(R"(<th class="{}">{}</th>)", sideOf(column),
             headings[column].substr(headings[column].starts_with('>') ? 1 : 0));
  for (const Row &row : rows) {
    Html cells;
    for (size_t column = 0; column < row.size(); ++column)
      cells.add(R"(<td class="{}">{}</td>)", sideOf(column), row[column]);
    body.add("<tr>{}</tr>\n", cells);
  }
  return Html::of("<div class=\"scroll\"><table><tr>{}</tr>\n{}</table></div>\n", head, body);
}

Html swatch(size_t colour) {
  return Html::of(R"(<svg class="swatch" width="10" height="10">)"
                  R"(<rect class="fill{}" width="10" height="10" rx="2"/></svg>)",
                  colour % colourCount);
}

Html legend(const std::vector<std::pair<size_t, std::string>> &entries) {
  Html items;
  for (const auto &[colour, label] : entries)
    items.add("<span>{}{}</span> ", swatch(colour), label);
  return Html::of("<p class=\"legend\">{}</p>\n", items);
}

std::string page(std::string_view title, std::string_view subtitle, const Html &body) {
  std::string sheet(style);
  for (size_t colour = 0; colour < colourCount; ++colour)
    sheet += fmt::format(".fill{0} {{ fill: {1}; }} .line{0} {{ stroke: {1}; }}\n", colour,
                         colours[colour]);
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{0}</title><style>{1}</style></head>
<body><h1>{0}</h1><p>{2}</p>
{3}</body></html>
)",
                     Html(title).text(), sheet, Html(subtitle).text(), body.text());
}

} // namespace lfc::pages
