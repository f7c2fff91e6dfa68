#pragma once

#include "runtime/recipe/Node.h"

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lfc::recipe {

/// Where a value was written.
struct Origin {
  /// For messages: `train.yaml:12`, `command line`.
  std::string place;
  /// What its paths are relative to. If empty they stay relative.
  std::filesystem::path folder;
};

/// Keeps the product of any two sizes, and a tensor's bytes, far inside 64 bits.
inline constexpr int64_t maxSize = 1 << 24;

/// The numbers that a key takes, and how a message says so.
struct Range {
  bool (*holds)(double);
  std::string_view description;
};

inline constexpr Range positive{[](double x) { return x > 0; }, "a number above 0"};
inline constexpr Range notNegative{[](double x) { return x >= 0; }, "a number from 0"};
inline constexpr Range belowOne{
    [](double x) { return x >= 0 && x < 1 && static_cast<float>(x) < 1; },
    "a number from 0 to below 1"};

/// Reads what a key was set to as one type or another. Each reading throws InputError if the value
/// is of another form, and the message also lists the words that `is` was asked about.
class Value {
public:
  Value(std::string name, Node &node, const Origin &origin)
      : name(std::move(name)), node(node), origin(origin) {}

  /// Whether the value is this word, in any case. YAML's null counts as `none`.
  bool is(std::string_view word);
  /// Whether the value is this word, number, truth value or `[]`, however it is spelled.
  bool means(std::string_view yaml) const;
  Node::Kind kind() const { return node.kind; }
  const std::string &text(std::string_view needed);

  bool boolean();
  int64_t integer(int64_t least, int64_t most = std::numeric_limits<int32_t>::max());
  uint64_t seed();
  double number(const Range &range);
  double seconds();
  uint64_t bytes();

  /// The text, which must be one of `words`.
  std::string oneOf(std::initializer_list<std::string_view> words);
  template <typename T>
  T choice(std::initializer_list<std::pair<std::string_view, T>> choices) {
    for (const auto &[word, meaning] : choices)
      if (is(word))
        return meaning;
    refuse("");
  }

  /// The text with `${NAME}` and a leading `~` replaced from the environment.
  std::string expanded(std::string_view needed);
  /// `expanded`, taken from the origin's folder.
  std::filesystem::path locate(std::string_view needed);
  /// As `locate`, and the node now holds the result, so that it means the same anywhere.
  std::filesystem::path path(std::string_view needed = "a path");
  /// Makes the node hold a path or name that is to be read back as it is.
  void replace(std::string_view literal);

  std::vector<Value> items(std::string_view needed);
  /// The members of a map that must have just these keys, in this order.
  std::vector<Value> members(std::initializer_list<std::string_view> keys);
  /// The same, where any may be left out.
  std::vector<std::optional<Value>> someMembers(std::initializer_list<std::string_view> keys);
  /// A map as a JSON object, with unquoted scalars typed as YAML 1.2 types them.
  std::string jsonObject();

  [[noreturn]] void refuse(std::string_view needed) const;
  /// Throws "PLACE: NAME is VALUE, but `objection`".
  [[noreturn]] void object(std::string_view objection) const;

private:
  std::string name;
  Node &node;
  const Origin &origin;
  std::vector<std::string_view> wordsTried;
};

/// A node that `Value::path` reads as exactly this text.
Node literalPath(std::string_view text);

} // namespace lfc::recipe
