// Pages that hold no script and fetch nothing. Text becomes markup only by being escaped.

#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

namespace lfc::pages {

class Html {
public:
  Html() = default;
  /// Text, which is escaped.
  Html(std::string_view text);
  Html(const std::string &text) : Html(std::string_view(text)) {}
  Html(const char *text) : Html(std::string_view(text)) {}

  /// `format` is markup. Each argument is a number, more markup, or text that is escaped.
  template <typename... Args>
  static Html of(const char *format, const Args &...args) {
    Html html;
    html.markup = fmt::format(fmt::runtime(format), safe(args)...);
    return html;
  }
  template <typename... Args>
  void add(const char *format, const Args &...args) {
    markup += of(format, args...).markup;
  }
  void operator+=(const Html &more) { markup += more.markup; }

  const std::string &text() const { return markup; }

private:
  template <typename Arg>
  static auto safe(const Arg &arg) {
    if constexpr (std::is_arithmetic_v<Arg>)
      return arg;
    else
      return Html(arg).markup;
  }

  std::string markup;
};

using Row = std::vector<Html>;

/// A heading that starts with `>` has its column set to the right, as for numbers.
Html table(const std::vector<std::string> &headings, const std::vector<Row> &rows);

/// A key to the colours, which are numbered. Each has the classes `fillN` and `lineN`.
inline constexpr size_t colourCount = 8;
Html swatch(size_t colour);
Html legend(const std::vector<std::pair<size_t, std::string>> &entries);

std::string page(std::string_view title, std::string_view subtitle, const Html &body);

} // namespace lfc::pages
