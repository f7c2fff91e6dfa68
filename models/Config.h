#pragma once

#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/Twine.h"
#include "llvm/Support/FormatVariadic.h"

#include <nlohmann/json.hpp>

#include <array>
#include <charconv>
#include <stdexcept>

namespace lfc::models {

/// A config that lfc cannot train as it stands. It never leaves `buildModel`.
class ConfigError : public std::runtime_error {
public:
  template <typename... Args>
  explicit ConfigError(const char *format, Args &&...args)
      : std::runtime_error(llvm::formatv(format, std::forward<Args>(args)...).str()) {}
};

/// As a recipe would have it, for messages.
inline std::string asWritten(double number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

/// A strict reader of config.json, or of an object in it. A key that is absent or null takes the
/// fallback, which is transformers' default for the family; one of the wrong kind throws.
class Config {
public:
  static constexpr int64_t widest = 1 << 18, deepest = 1024;

  /// `used`, if any, gets each key that is read, with its value or fallback.
  explicit Config(nlohmann::json values, std::string prefix = "", nlohmann::json *used = nullptr)
      : values(std::move(values)), prefix(std::move(prefix)), used(used) {}

  bool isEmpty() const { return values.empty(); }
  bool has(llvm::StringRef key) { return find(key) != nullptr; }
  bool isNull(llvm::StringRef key) { return values.contains(key.str()) && !has(key); }
  /// For the keys in which transformers takes 0 for absent.
  bool hasNonZero(llvm::StringRef key) { return has(key) && *find(key) != 0; }
  bool equals(llvm::StringRef key, const nlohmann::json &value) {
    return has(key) && *find(key) == value;
  }
  bool wasRead(llvm::StringRef key) const { return read.contains(key); }

  /// Notes that the user set `key`, so that no part of its value may be without effect.
  void markOverridden(llvm::StringRef key) { overridden.insert(key); }
  bool isOverridden(llvm::StringRef key) const { return overridden.contains(key); }

  /// Notes that `key` has no effect, because of `winner`.
  void hide(llvm::StringRef key, const llvm::Twine &winner) { hiders[key] = winner.str(); }
  std::string hiderOf(llvm::StringRef key) const { return hiders.lookup(key); }
  /// Which of two names for one setting counts: `winner` wherever it is set.
  llvm::StringRef either(llvm::StringRef winner, llvm::StringRef key);

  int64_t integer(llvm::StringRef key, int64_t fallback, int64_t least, int64_t most);
  int64_t size(llvm::StringRef key, int64_t fallback) { return integer(key, fallback, 1, 1 << 24); }
  /// The width of an activation. A kernel may keep a total for each column on its stack.
  int64_t width(llvm::StringRef key, int64_t fallback) { return integer(key, fallback, 1, widest); }
  /// A number above 0 that f32 can hold. Without a fallback the key must be there.
  double positive(llvm::StringRef key, std::optional<double> fallback = std::nullopt);
  /// Likewise, but 0 for null: a soft cap.
  double positiveOrNone(llvm::StringRef key, double fallback);
  /// A list of `count` numbers above 0.
  std::vector<double> positives(llvm::StringRef key, int64_t count);
  /// A list of whole numbers, or none if the key is absent.
  std::vector<int64_t> integers(llvm::StringRef key);
  /// A whole number, or a list that has the same one for each layer.
  int64_t forAllLayers(llvm::StringRef key, int64_t fallback, int64_t least, int64_t most);
  /// A number in [0, 1).
  double fraction(llvm::StringRef key, double fallback);
  /// Two numbers from 0 on, in order, of which the second may be infinite: by default, all of
  /// those.
  std::pair<double, double> interval(llvm::StringRef key);
  bool flag(llvm::StringRef key, bool fallback);
  std::string choice(llvm::StringRef key, llvm::StringRef fallback,
                     llvm::ArrayRef<llvm::StringRef> choices);
  /// A list of `count` choices, or else of one for each of up to `deepest` layers. It is empty if
  /// the key is absent.
  std::vector<std::string> choices(llvm::StringRef key, std::optional<int64_t> count,
                                   llvm::ArrayRef<llvm::StringRef> choices);
  /// Text that has one of the `alphabet` for each of up to `deepest` layers.
  std::string letters(llvm::StringRef key, llvm::StringRef fallback, llvm::StringRef alphabet);
  /// Whether the key is a list that has a name with this ending.
  bool listsEnding(llvm::StringRef key, llvm::StringRef ending);
  /// Empty if the key is absent.
  Config object(llvm::StringRef key);

  /// Refuses a setting that changes the mathematics, unless it is absent, null or `neutral`.
  void refuseUnless(llvm::StringRef key, const nlohmann::json &neutral);
  /// Refuses the `value` of `key` unless it divides that of `wholeKey`.
  void requireDivisor(llvm::StringRef key, int64_t value, llvm::StringRef wholeKey,
                      int64_t whole) const;
  /// Refuses any key that was not read.
  void refuseUnread(llvm::StringRef reason) const;

private:
  const nlohmann::json *find(llvm::StringRef key);
  /// The value or else the fallback, if it is a T that `suits`.
  template <typename T>
  T get(llvm::StringRef key, std::optional<T> fallback, const llvm::Twine &needed,
        llvm::function_ref<bool(const T &)> suits = nullptr);
  [[noreturn]] void refuse(llvm::StringRef key, const llvm::Twine &needed) const;

  nlohmann::json values;
  std::string prefix;
  nlohmann::json *used;
  llvm::StringSet<> read, overridden;
  llvm::StringMap<std::string> hiders;
};

} // namespace lfc::models
