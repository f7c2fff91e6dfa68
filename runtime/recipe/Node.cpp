#include "runtime/recipe/Node.h"

#include "runtime/support/Error.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cctype>
#include <span>
#include <sstream>

namespace lfc::recipe {
namespace {

/// An alias may refer to the node that holds it, or double the tree at each level.
constexpr int maxDepth = 32;
constexpr int maxNodes = 200'000;
constexpr size_t maxTextBytes = 1 << 23, maxMembers = 1000;

class Converter {
public:
  explicit Converter(const std::string &source) : source(source) {}

  Node convert(const YAML::Node &from, int depth = 0) {
    textBytes += from.IsScalar() ? from.Scalar().size() : 0;
    if (depth > maxDepth || ++nodes > maxNodes || textBytes > maxTextBytes)
      throw InputError("{}: too large or too deeply nested: with aliases expanded, it may have {} "
                       "levels, {} values and {} MiB of text; does an alias refer to itself?",
                       source, maxDepth, maxNodes, maxTextBytes >> 20);
    Node node;
    if (from.IsScalar()) {
      node = Node::scalar(from.Scalar(), from.Tag() == "!" || from.Tag().ends_with(":str"));
    } else if (from.IsSequence()) {
      node.kind = Node::Kind::List;
      for (const auto &item : from)
        node.children.push_back(convert(item, depth + 1));
    } else if (from.IsMap()) {
      node.kind = Node::Kind::Map;
      for (const auto &member : from)
        addMember(node, member.first, convert(member.second, depth + 1));
      expandMergeKey(node);
    }
    node.line = from.Mark().line + 1;
    return node;
  }

private:
  void addMember(Node &map, const YAML::Node &key, Node member) {
    member.line = key.Mark().line + 1;
    if (!key.IsScalar())
      throw InputError("{}:{}: a key must be a name", source, member.line);
    member.key = key.Scalar();
    textBytes += member.key.size();
    checkRoomIn(map, member.line);
    if (const Node *earlier = map.find(member.key))
      throw InputError("{}:{}: `{}` is already set on line {}; keep one of the two", source,
                       member.line, member.key, earlier->line);
    map.children.push_back(std::move(member));
  }

  void checkRoomIn(const Node &map, int line) const {
    if (map.children.size() >= maxMembers)
      throw InputError("{}:{}: a map may have at most {} keys", source, line, maxMembers);
  }

  void expandMergeKey(Node &map) const {
    auto found = std::ranges::find(map.children, "<<", &Node::key);
    if (found == map.children.end())
      return;
    const Node merged = std::move(*found);
    map.children.erase(found);
    for (const Node &other :
         merged.kind == Node::Kind::List ? std::span(merged.children) : std::span(&merged, 1)) {
      if (other.kind != Node::Kind::Map)
        throw InputError("{}:{}: `<<` needs a map or a list of maps", source, merged.line);
      for (const Node &member : other.children)
        if (!map.find(member.key)) {
          checkRoomIn(map, merged.line);
          map.children.push_back(member);
        }
    }
  }

  const std::string &source;
  int nodes = 0;
  size_t textBytes = 0;
};

/// YAML::Load passes over later documents, and YAML::LoadAll never returns from a stray comma.
bool hasSecondDocument(const std::string &text) {
  struct : YAML::EventHandler {
    void OnDocumentStart(const YAML::Mark &) override { ++documents; }
    void OnDocumentEnd() override {}
    void OnNull(const YAML::Mark &, YAML::anchor_t) override {}
    void OnAlias(const YAML::Mark &, YAML::anchor_t) override {}
    void OnScalar(const YAML::Mark &, const std::string &, YAML::anchor_t,
                  const std::string &) override {
      found |= documents > 1;
    }
    void OnSequenceStart(const YAML::Mark &, const std::string &, YAML::anchor_t,
                         YAML::EmitterStyle::value) override {}
    void OnSequenceEnd() override {}
    void OnMapStart(const YAML::Mark &, const std::string &, YAML::anchor_t,
                    YAML::EmitterStyle::value) override {}
    void OnMapEnd() override {}

    int documents = 0;
    bool found = false;
  } watcher;
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  // A closing `---` starts an empty second document, which is harmless.
  while (parser.HandleNextDocument(watcher))
    if (watcher.found || watcher.documents > 2)
      return true;
  return false;
}

/// The likeliest cause of a syntax error that the parser's own words would not reveal.
std::string_view hintFor(const std::string &text) {
  for (auto [sign, hint] : {std::pair{"\n\t", "; indent with spaces, not tabs"},
                            {"\xc2\xa0", "; replace the no-break spaces with plain ones"},
                            {"```", "; remove the ``` lines"},
                            {"${", "; inside { } or [ ], a path with ${NAME} needs quotes"}})
    if (text.find(sign) != std::string::npos)
      return hint;
  return "";
}

std::string scalarToYaml(const std::string &text, bool quoted) {
  auto isPlain = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("_./+-").find(char(c)) != std::string_view::npos;
  };
  bool plain = !quoted && !text.empty() && text != "-" && std::ranges::all_of(text, isPlain);
  return plain ? text : quote(text);
}

/// YAML wants a `?` before a key of over 1,024 characters, which escapes can make of a shorter one.
std::string keyToYaml(const std::string &key) {
  std::string text = scalarToYaml(key, false);
  return text.size() > 1000 ? "? " + text + " : " : text + ": ";
}

} // namespace

Node Node::scalar(std::string text, bool quoted) {
  return {.kind = Kind::Scalar, .text = std::move(text), .quoted = quoted};
}

const Node *Node::find(std::string_view name) const {
  auto found = std::ranges::find(children, name, &Node::key);
  return found == children.end() ? nullptr : &*found;
}

Node parseYaml(std::string text, const std::string &source) {
  // YAML allows a lone CR as a line end, but the parser does not know it.
  if (text.find('\n') == std::string::npos)
    std::ranges::replace(text, '\r', '\n');
  try {
    if (hasSecondDocument(text))
      throw InputError("{}: more follows the first YAML document; remove the `---` or stray comma",
                       source);
    return Converter(source).convert(YAML::Load(text));
  } catch (const YAML::Exception &error) {
    throw InputError("{}:{}: not valid YAML: {}{}", source, error.mark.line + 1, error.msg,
                     hintFor(text));
  }
}

std::string toYaml(const Node &node) {
  if (node.kind == Node::Kind::Null)
    return "null";
  if (node.kind == Node::Kind::Scalar)
    return scalarToYaml(node.text, node.quoted);
  bool isMap = node.kind == Node::Kind::Map;
  std::string members;
  for (const Node &child : node.children)
    members += fmt::format("{}{}{}", members.empty() ? "" : ", ", isMap ? keyToYaml(child.key) : "",
                           toYaml(child));
  return isMap ? "{" + members + "}" : "[" + members + "]";
}

std::string quote(std::string_view text) {
  std::string result = "\"";
  for (char c : text) {
    if (c == '"' || c == '\\')
      result += {'\\', c};
    else if (static_cast<unsigned char>(c) < ' ')
      result += fmt::format("\\u{:04x}", int(c));
    else
      result += c;
  }
  return result + '"';
}

} // namespace lfc::recipe
