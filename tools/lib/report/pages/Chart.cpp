#include "tools/lib/report/pages/Chart.h"

#include <algorithm>
#include <cmath>

namespace lfc::pages {
namespace {

constexpr int plotHeight = 190, leftMargin = 66, topMargin = 22, bottomMargin = 36,
              rightMargin = 24;

Axis widened(Axis axis) {
  if (axis.high - axis.low > 1e-6 * std::abs(axis.high))
    return axis;
  double margin = axis.counts || axis.high == 0 ? 1 : std::abs(axis.high) / 10;
  return {axis.low - margin, axis.high + margin, axis.label, axis.counts};
}

} // namespace

std::vector<double> Axis::ticks(int count) const {
  double rough = (high - low) / count, power = std::pow(10, std::floor(std::log10(rough)));
  double step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
  step = counts ? std::max(step, 1.0) : step;
  std::vector<double> values;
  for (int number = 0; number <= count; ++number)
    if (double value = (std::ceil(low / step) + number) * step; value <= high + step * 1e-9)
      values.push_back(value);
  return values;
}

std::string tickLabel(double value) {
  for (auto [unit, size] : {std::pair{"G", 1e9}, {"M", 1e6}, {"k", 1e3}})
    if (std::abs(value) >= (size == 1e3 ? 1e4 : size) && std::abs(value) < 1e3 * size)
      return fmt::format("{:.5g}{}", value / size, unit);
  return fmt::format("{:.5g}", value);
}

Chart::Chart(Axis x, Axis y) : x(widened(std::move(x))), y(widened(std::move(y))) {}

Point Chart::place(Point point) const {
  auto share = [](const Axis &axis, double value) {
    return std::clamp((value - axis.low) / (axis.high - axis.low), 0.0, 1.0);
  };
  return {leftMargin + plotWidth * share(x, point.x),
          topMargin + plotHeight * (1 - share(y, point.y))};
}

std::string Chart::listOf(const std::vector<Point> &points) const {
  std::string list;
  for (Point point : points)
    list += fmt::format("{:.1f},{:.1f} ", place(point).x, place(point).y);
  return list;
}

void Chart::line(const std::vector<Point> &points, size_t colour, size_t dashes) {
  if (points.size() <= 1)
    return dots(points, colour, "");
  marks.add(R"(<polyline class="curve line{}" stroke-dasharray="{} {}" points="{}"/>)",
            colour % colourCount, 12 / (dashes + 1), dashes > 0 ? 3 : 0, listOf(points));
}

void Chart::dots(const std::vector<Point> &points, size_t colour, std::string_view name) {
  for (Point point : points)
    marks.add(R"(<circle class="fill{}" cx="{:.1f}" cy="{:.1f}" r="3">)"
              "<title>{} {:.5g} at {} {:.10g}</title></circle>",
              colour % colourCount, place(point).x, place(point).y, name, point.y, x.label,
              point.x);
}

void Chart::area(const std::vector<Point> &lower, const std::vector<Point> &upper, size_t colour,
                 bool faint) {
  marks.add(R"(<polygon class="fill{}{}" points="{}{}"/>)", colour % colourCount,
            faint ? " band" : "", listOf(upper), listOf({lower.rbegin(), lower.rend()}));
}

void Chart::flag(double value, size_t colour) {
  marks.add(R"(<rect class="fill{}" x="{:.1f}" y="{}" width="2" height="10"/>)",
            colour % colourCount, place({value, 0}).x - 1, topMargin - 10);
}

void Chart::level(double value, std::string_view label) {
  marks.add(R"(<line class="limit" x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/>)"
            R"(<text x="{1}" y="{2:.1f}" dy="-4" text-anchor="end">{3}</text>)",
            leftMargin, leftMargin + plotWidth, place({0, value}).y, label);
}

Html Chart::draw(std::string_view title) const {
  constexpr int bottom = topMargin + plotHeight;
  Html grid;
  for (double tick : y.ticks(6))
    grid.add(R"(<line class="grid" x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/>)"
             R"(<text x="{0}" y="{2:.1f}" dx="-6" dy="4" text-anchor="end">{3}</text>)",
             leftMargin, leftMargin + plotWidth, place({0, tick}).y, tickLabel(tick));
  for (double tick : x.ticks(8))
    grid.add(R"(<line class="grid" x1="{0:.1f}" x2="{0:.1f}" y1="{1}" y2="{2}"/>)"
             R"(<text x="{0:.1f}" y="{2}" dy="15" text-anchor="middle">{3}</text>)",
             place({tick, 0}).x, topMargin, bottom, tickLabel(tick));
  grid.add(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)"
           R"(<text x="{}" y="11" dx="-6" text-anchor="end">{}</text>)",
           leftMargin + plotWidth / 2, bottom + bottomMargin - 4, x.label, leftMargin, y.label);
  return Html::of(R"(<div><h3>{0}</h3><svg class="fit" role="img" aria-label="{0}" )"
                  R"(viewBox="0 0 {1} {2}">{3}{4}</svg></div>)"
                  "\n",
                  title, leftMargin + plotWidth + rightMargin, bottom + bottomMargin, grid, marks);
}

} // namespace lfc::pages
