// A recipe is gathered from layers (defaults, an artifact, a file, the command line) in `Settings`,
// and then read, key by key, into a `Recipe`.

#pragma once

#include "runtime/options/CompileKeys.h"
#include "runtime/options/RunOptions.h"
#include "runtime/recipe/Value.h"

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lfc::recipe {

struct Key;

/// When a key is read. Changing a `Run` key never recompiles.
enum class Phase { Compile, Run };

struct MemoryLimit {
  bool automatic = true;
  std::optional<uint64_t> bytes; ///< empty for `auto` and `none`
};

/// How raw files become tokens, beside `run.data`.
struct Preparation {
  std::string fields = "{}", templateArguments = "{}"; ///< JSON objects
  std::string badRows = "error";
};

/// `FILE.py:NAME`.
struct PythonFunction {
  std::filesystem::path file;
  std::string name;
};

struct Recipe : CompileKeys {
  /// Set where `model` is no folder and has the form of a hub name. `run.model` is then the folder
  /// that was looked for.
  std::optional<std::string> hubName;
  std::optional<std::string> teacherHubName; ///< likewise, for `run.teacher`
  std::string frontend = "auto";
  bool trustsCode = false;
  std::optional<std::filesystem::path> graph;
  std::optional<PythonFunction> loss;
  std::string target;
  /// `parallel: auto`. An `auto` global batch is then 0, as it depends on the devices.
  bool choosesLayout = false;
  std::optional<int64_t> devices;
  std::optional<std::filesystem::path> cluster;
  /// `tokens.train`, where it is not yet the ids of `lora`: `auto`, or a list with a token's text.
  bool choosesTokens = false;
  std::vector<std::string> namedTokens;
  Preparation preparation;
  MemoryLimit memoryLimit;
  /// `model` and `data.paths` are empty where the recipe has none. A data path may be raw text.
  runtime::RunOptions run;

  bool needsWeights() const { return run.init == runtime::Init::Pretrained && (!run.from || lora); }
};

/// The `moe` keys. They come from the values, so that how they were spelled makes no difference.
std::map<std::string, std::string> describe(const models::Balancing &balancing);

/// For a program that downloads nothing: a hub name is no folder, which serves only a run that
/// needs no weights from it. Throws InputError.
void findLocalModel(Recipe &recipe);

/// A later layer replaces an earlier one's values, a key at a time. Every method throws InputError
/// with the place, the key and the value.
class Settings {
public:
  /// The default output is `runs/<name>`.
  explicit Settings(const std::string &name);

  /// Paths in it are relative to the file.
  void addFile(const std::filesystem::path &file);
  /// Paths in it are left as they are.
  void addText(const std::string &yaml, const std::string &source);
  /// `KEY=VALUE` arguments, whose paths are relative to the working directory.
  void addArguments(const std::vector<std::string> &arguments);
  /// From now on, refuses a key that this artifact has fixed.
  void fixCompileKeys(std::string artifactName) { artifact = std::move(artifactName); }

  /// Replaces a path or a list of paths with what a tool has made of it.
  void set(const std::string &key, Node node);
  /// The value as it was written.
  const Node &written(const std::string &key) const { return values.at(key).node; }

  void forget(std::string_view key);
  /// Whether any layer has set the key.
  bool isSet(std::string_view key) const { return values.find(key)->second.layer > 0; }
  /// Whether it was set beside `parallel: auto` or later, so that a search must keep it.
  bool isPinned(std::string_view key) const {
    return autoLayer && values.find(key)->second.layer >= *autoLayer;
  }
  /// As if the last layer had `parallel: auto`.
  void openLayout() {
    autoLayer = layer;
    forgetLayout();
  }
  bool choosesLayout() const { return autoLayer.has_value(); }

  Recipe read() const;

  /// Every key that is in force, defaults included, with paths resolved.
  std::string toYaml(std::optional<Phase> only = std::nullopt) const;
  /// The same for the run-time keys, as `KEY=VALUE`.
  std::vector<std::string> runArguments() const;

private:
  struct Setting {
    Node node;
    Origin origin;
    int layer = 0; ///< 0 for a default
  };
  /// In the order of the key table.
  using Resolved = std::vector<std::pair<const Key *, Node>>;

  void addDocument(const std::string &yaml, const std::string &source,
                   const std::filesystem::path &folder);
  /// `inFile` adds each member's line to the origin, and refuses a key that comes twice.
  void add(const std::string &name, const Node &node, const Origin &origin, bool inFile);
  void store(const Key &key, const Node &node, const Origin &origin, bool inFile);
  void useDefault(const Key &key);
  /// For `parallel: auto` and `none`.
  void forgetLayout();
  Resolved resolve(Recipe &recipe) const;

  std::map<std::string, Setting, std::less<>> values;
  int layer = 0;
  std::optional<int> autoLayer;
  std::optional<std::string> artifact;
};

} // namespace lfc::recipe
