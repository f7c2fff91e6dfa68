#pragma once

#include "tools/lib/report/pages/Html.h"

namespace lfc::pages {

struct Point {
  double x = 0, y = 0;
};

struct Axis {
  double low = 0, high = 1;
  std::string label;
  /// Whether only whole numbers get ticks.
  bool counts = false;

  /// About so many round numbers.
  std::vector<double> ticks(int count) const;
};

std::string tickLabel(double value);

/// Curves over two linear axes, as SVG. What lies outside them is cut off.
class Chart {
public:
  /// The plot's width in points, which is as many as a curve can show.
  static constexpr int plotWidth = 490;

  Chart(Axis x, Axis y);

  /// Lines of the same colour differ by their `dashes`, of which 0 is none.
  void line(const std::vector<Point> &points, size_t colour, size_t dashes = 0);
  void dots(const std::vector<Point> &points, size_t colour, std::string_view name);
  /// Fills what lies between two curves.
  void area(const std::vector<Point> &lower, const std::vector<Point> &upper, size_t colour,
            bool faint = false);
  /// A short bar above the plot.
  void flag(double x, size_t colour);
  void level(double y, std::string_view label);

  Html draw(std::string_view title) const;

private:
  Point place(Point point) const;
  std::string listOf(const std::vector<Point> &points) const;

  Axis x, y;
  Html marks;
};

} // namespace lfc::pages
