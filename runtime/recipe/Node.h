// YAML as a plain tree, with aliases and merge keys expanded and scalars left as text.

#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lfc::recipe {

struct Node {
  enum class Kind { Null, Scalar, List, Map };

  Kind kind = Kind::Null;
  std::string text;
  /// Tells the string "1" from the number, where no key says which is meant.
  bool quoted = false;
  std::vector<Node> children;
  /// Its name in the map that holds it.
  std::string key;
  /// From 1; for a map's member, the line of its key.
  int line = 0;

  static Node scalar(std::string text, bool quoted = false);
  const Node *find(std::string_view name) const;
};

/// Takes one document in UTF-8, or in UTF-16 with a byte order mark. Throws InputError, in which
/// `source` stands for the text, for bad syntax and for a key that a map holds twice.
Node parseYaml(std::string text, const std::string &source);

/// One line of YAML that `parseYaml` turns back into `node`.
std::string toYaml(const Node &node);

/// A JSON string, which YAML reads too.
std::string quote(std::string_view text);

} // namespace lfc::recipe
