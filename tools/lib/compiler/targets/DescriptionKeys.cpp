#include "tools/lib/compiler/targets/DescriptionKeys.h"

#include "runtime/recipe/Scalars.h"
#include "runtime/support/Error.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <functional>
#include <set>
#include <sstream>

namespace lfc::targets {
namespace {

using recipe::Value;
using Items = std::vector<std::string>;
using Reader = std::function<std::string(Value &)>;

Items wordsOf(const char *text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

/// Roles or constants of one library, which a description needs `when` it has that key, or if that
/// starts with `!`, when it lacks it. With no `when` they are optional.
struct Members {
  const char *section, *when, *names;
};

constexpr Members members[] = {
    {"driver.symbols", "driver.files",
     "init device_count device device_name device_attribute free_memory allocate free pin unpin "
     "fill upload download copy priority_range create_stream destroy_stream finish_stream "
     "stream_wait create_event destroy_event record_event finish_event elapsed_time load_module "
     "unload_module find_kernel launch"},
    {"driver.symbols", nullptr, "error_text error_name set_device begin_capture upload_graph"},
    {"driver.symbols", "!driver.symbols.set_device",
     "retain_context enter_context release_context device_memory"},
    {"driver.symbols", "driver.symbols.begin_capture",
     "end_capture destroy_graph instantiate launch_graph destroy_instance"},
    {"driver.values", "driver.files",
     "major_version minor_version multiprocessor_count no_device out_of_memory "
     "non_blocking_stream untimed_event"},
    {"driver.values", "driver.symbols.begin_capture", "relaxed_capture instantiate_flags"},
    {"driver.symbols", nullptr, "set_kernel_attribute encode_tensor_map"},
    {"driver.symbols", "driver.symbols.encode_tensor_map", "version"},
    {"driver.values", "driver.symbols.set_kernel_attribute", "dynamic_shared_memory"},
    {"driver.values", "driver.symbols.encode_tensor_map",
     "map_u8 map_bf16 map_f32 swizzle_32 swizzle_64 swizzle_128 l2_promotion"},
    {"driver.values", nullptr, "buffer_pointer buffer_size buffer_end"},
    {"products.symbols", "products.files", "create destroy set_stream gemm batched_gemm"},
    {"products.symbols", nullptr, "set_workspace set_math_mode set_atomics_mode"},
    {"products.values", "products.files", "plain transposed f32 bf16 compute_f32 algorithm"},
    {"products.values", "products.symbols.set_math_mode", "math_mode"},
    {"products.values", "products.symbols.set_atomics_mode", "no_atomics"},
    {"collectives.symbols", "collectives.files",
     "error_name make_id join destroy abort begin_group end_group all_reduce all_gather "
     "reduce_scatter send receive"},
    {"collectives.symbols", nullptr, "last_error async_error"},
    {"collectives.values", "collectives.files", "sum u8 i32 f32 bf16"},
};

constexpr const char *layoutKeys =
    "mma.a.lanes mma.a.registers mma.b.lanes mma.b.registers mma.c.lanes mma.c.registers";

std::string line(Value &value) {
  std::string text = value.text("a line of text");
  text.erase(text.find_last_not_of('\n') + 1); // YAML's blocks end with one
  if (text.empty() || text.find('\n') != std::string::npos)
    value.refuse("a single line");
  return text;
}

/// A folder is relative to the description.
std::string folder(Value &value) {
  std::string text = line(value);
  return text.starts_with('/') ? text : value.locate("a path").string();
}

/// So is a file, unless it lies in the SDK or is a plain name, which the system looks for.
std::string file(Value &value) {
  std::string text = line(value);
  return text.starts_with("{sdk}") || text.find('/') == std::string::npos ? text : folder(value);
}

std::string header(Value &value) {
  std::string text = line(value);
  if (text.find_first_of("<>\"") != std::string::npos)
    value.refuse("a header's bare name, with no brackets");
  return text;
}

std::string word(Value &value) {
  constexpr std::string_view form = "a word of letters, digits, `_` and `-`";
  const std::string &text = value.text(form);
  if (!std::ranges::all_of(text,
                           [](unsigned char c) { return isalnum(c) || c == '_' || c == '-'; }))
    value.refuse(form);
  return text;
}

std::string constant(Value &value) {
  std::string text = value.text("a whole number");
  int number = 0, base = text.starts_with("0x") ? 16 : 10;
  text.erase(0, base == 16 ? 2 : 0);
  const char *end = text.data() + text.size();
  if (auto [stop, error] = std::from_chars(text.data(), end, number, base);
      stop != end || error != std::errc())
    value.refuse("a whole number of 32 bits");
  return std::to_string(number);
}

std::string version(Value &value) {
  const std::string &text = value.text("a version such as 9.0");
  if (std::ranges::count(text, '.') != 1 || !recipe::parseNumber(text))
    value.refuse("a major and a minor version, such as 9.0");
  return text;
}

std::string rate(Value &value) { return fmt::to_string(value.number(recipe::positive)); }

std::string inUnits(uint64_t bytes) {
  for (auto [shift, unit] : {std::pair{30, "GiB"}, {20, "MiB"}, {10, "KiB"}})
    if (std::countr_zero(bytes) >= shift)
      return fmt::format("{}{}", bytes >> shift, unit);
  return fmt::format("{}B", bytes);
}

std::string size(Value &value) { return inUnits(value.bytes()); }
std::string truth(Value &value) { return fmt::to_string(value.boolean()); }

/// The least that every kernel is sure to fit.
std::string sharedSize(Value &value) {
  std::optional<uint64_t> bytes = recipe::parseSize(value.text("a size such as 48KiB"));
  if (!bytes || *bytes < (28 << 10) || *bytes > (1 << 20))
    value.refuse("a size from 28KiB to 1MiB");
  return inUnits(*bytes);
}

/// Such as `k8`: a matmul's dimension, and a power of two.
std::string layoutStep(Value &value) {
  constexpr std::string_view form = "m, n or k and a power of two up to 64, such as k8";
  const std::string &text = value.text(form);
  for (char axis : {'m', 'n', 'k'})
    for (int step = 1; step <= 64; step *= 2)
      if (text == fmt::format("{}{}", axis, step))
        return text;
  value.refuse(form);
}

Reader powerOfTwo(int64_t least, int64_t most) {
  return [=](Value &value) {
    int64_t number = value.integer(least, most);
    if (!std::has_single_bit(static_cast<uint64_t>(number)))
      value.refuse("a power of two");
    return std::to_string(number);
  };
}

template <typename... Words>
Reader oneOf(Words... words) {
  return [=](Value &value) { return value.oneOf({words...}); };
}

struct Form {
  Reader read;
  bool isList = false;
};

/// `*` stands for any name.
const std::map<std::string, Form, std::less<>> &forms() {
  static const auto all = [] {
    std::map<std::string, Form, std::less<>> table = {
        {"name", {word}},
        {"chip", {word}},
        {"card", {line}},
        {"versions", {version, true}},
        {"warp_width", {powerOfTwo(32, 128)}},
        {"block_threads", {powerOfTwo(256, 1024)}},
        {"shared_memory", {sharedSize}},
        {"dynamic_shared_memory", {sharedSize}},
        {"multiprocessors", {[](Value &value) { return std::to_string(value.integer(1, 4096)); }}},
        {"memory", {size}},
        {"communicator_memory", {size}},
        {"peer_memory", {size}},
        {"tflops.f32", {rate}},
        {"tflops.bf16", {rate}},
        {"tflops.fp8", {rate}},
        {"gigabytes_per_second.memory", {rate}},
        {"gigabytes_per_second.within_host", {rate}},
        {"gigabytes_per_second.between_hosts", {rate}},
        {"fp8_encoding", {oneOf("e4m3", "e4m3fnuz")}},
        {"sdk.name", {line}},
        {"sdk.variables", {word, true}},
        {"sdk.folders", {folder, true}},
        {"sdk.python_package", {word}},
        {"sdk.visible_devices", {word}},
        {"environment.*", {line}},
        {"code.route", {oneOf("nvvm", "rocdl", "source")}},
        {"code.features", {line}},
        {"code.compiler", {file, true}},
        {"code.arguments", {line, true}},
        {"code.extension", {word}},
        {"code.headers", {header, true}},
        {"code.bf16_type", {line}},
        {"code.bf16_rounding", {line}},
        {"code.shuffle", {line}},
        {"code.mma", {line}},
        {"mma.with", {oneOf("ldmatrix", "cp.async", "wgmma", "tma", "fp8"), true}},
        {"driver.files", {file, true}},
        {"driver.arguments", {oneOf("pointers", "buffer")}},
        {"products.library", {oneOf("blas", "cublaslt")}},
        {"products.fp8", {oneOf("tensor", "block")}},
        {"products.files", {file, true}},
        {"experts.library", {oneOf("cutlass")}},
        {"experts.dated", {truth}},
        {"attention.library", {oneOf("cudnn")}},
        {"attention.forward", {oneOf("alibi", "mask", "softcap", "wide_heads"), true}},
        {"attention.backward", {oneOf("alibi", "mask", "softcap", "wide_heads"), true}},
        {"attention.deterministic", {oneOf("alibi", "mask", "softcap", "wide_heads"), true}},
        {"attention.ragged", {oneOf("plain", "dropout", "deterministic"), true}},
        {"attention.latent", {truth}},
        {"attention.unmasked_half_tile", {truth}},
        {"attention.tile_registers",
         {[](Value &value) { return std::to_string(value.integer(96, 448)); }}},
        {"collectives.files", {file, true}},
        {"collectives.host_variable", {word}},
        {"collectives.environment.*", {line}},
        {"known_failures.*", {line}},
    };
    for (const std::string &key : wordsOf(layoutKeys))
      table[key] = {layoutStep, true};
    for (const Members &group : members)
      for (const std::string &name : wordsOf(group.names)) {
        bool isSymbol = std::string_view(group.section).ends_with("symbols");
        table[fmt::format("{}.{}", group.section, name)] = {isSymbol ? word : constant,
                                                            isSymbol || name == "no_device"};
      }
    return table;
  }();
  return all;
}

/// Such as `tflops.`, or empty at the top.
std::string sectionOf(const std::string &key) { return key.substr(0, key.rfind('.') + 1); }

std::set<std::string> namesIn(const std::string &section) {
  std::set<std::string> names;
  if (section.empty())
    names = {"like", "chips", "cards"};
  for (const auto &[key, form] : forms())
    if (key.starts_with(section))
      names.insert(key.substr(section.size(), key.find('.', section.size()) - section.size()));
  return names;
}

class Reading {
public:
  Reading(const Settings &settings, const std::string &source)
      : settings(settings), source(source) {}

  bool has(std::string_view key) const { return settings.contains(key); }
  Items list(std::string_view key) const { return has(key) ? settings.find(key)->second : Items(); }
  std::string text(std::string_view key) const { return has(key) ? list(key).front() : ""; }
  double number(std::string_view key) const { return recipe::parseNumber(text(key)).value_or(0); }
  uint64_t bytes(std::string_view key, uint64_t otherwise = 0) const {
    return recipe::parseSize(text(key)).value_or(otherwise);
  }
  int64_t count(std::string_view key, int64_t otherwise = 0) const {
    return has(key) ? std::stoll(text(key)) : otherwise;
  }

  void require(const char *keys, std::string_view reason, std::string_view section = "") const {
    for (const std::string &key : wordsOf(keys))
      if (!has(std::string(section) + key))
        throw InputError("{}: {}{} is missing, which {} needs; docs/porting.md says what it is",
                         source, section, key, reason);
  }

  void requireIf(const char *key, const char *value, const char *keys) const {
    if (text(key) == value)
      require(keys, fmt::format("`{}: {}`", key, value));
  }

  void checkWhole() const {
    require("chip warp_width shared_memory multiprocessors", "every description");
    if (has("code.route"))
      require("memory driver.files", "a description with a code.route");
    requireIf("code.route", "source", "code.compiler code.arguments code.extension");
    requireIf("driver.arguments", "buffer",
              "driver.values.buffer_pointer driver.values.buffer_size driver.values.buffer_end");
    requireIf("products.library", "blas", "products.files");
    requireIf("products.fp8", "block", "experts.library");
    if (has("code.bf16_rounding"))
      require("code.bf16_type", "code.bf16_rounding");
    if (has("products.files") && !has("products.library"))
      object("products.files", "there is no products.library; `products: none` takes it all away");
    for (const auto &[section, when, names] : members)
      if (when && (*when == '!' ? has("driver.files") && !has(when + 1) : has(when)))
        require(names,
                fmt::format("a description with{} {}", *when == '!' ? "out" : "",
                            when + (*when == '!')),
                fmt::format("{}.", section));

    std::string arguments = fmt::to_string(fmt::join(list("code.arguments"), " "));
    for (const char *mark : {"{source}", "{output}"})
      if (text("code.route") == "source" && arguments.find(mark) == std::string::npos)
        throw InputError("{}: code.arguments lacks {}; put it, in quotes, where the compiler takes "
                         "that file",
                         source, mark);
    if (has("products.fp8") &&
        (text("products.library") != "cublaslt" || text("fp8_encoding") == "e4m3fnuz"))
      object("products.fp8", "only cublaslt multiplies FP8, and only e4m3; set it to none");
    for (const char *key : {"products.library", "experts.library", "attention.library"})
      if (has(key) && text(key) != "blas" && text("driver.symbols.init") != "cuInit")
        object(key, "that needs NVIDIA's driver; set it to none");
    checkRoute();
  }

  /// A route that has no spelling of the instruction has no use for its layouts.
  std::optional<codegen::MmaDescription> mma() const {
    std::string route = text("code.route");
    auto isGiven = [&](const std::string &key) { return has(key); };
    if (std::ranges::none_of(wordsOf(layoutKeys), isGiven) ||
        !(route.empty() || route == "nvvm" || has("code.mma")))
      return std::nullopt;
    require(layoutKeys, "a description with an mma");
    codegen::MmaDescription mma{
        .a = fragment("a", "mk"), .b = fragment("b", "nk"), .c = fragment("c", "mn")};
    codegen::Offset a = extentOf(mma.a), b = extentOf(mma.b), c = extentOf(mma.c);
    if (a.column != b.column || c != codegen::Offset{a.row, b.row} || c.row < 8 || c.column < 8)
      throw InputError(
          "{}: mma's a is {} x {}, its b {} x {} and its c {} x {}; they must be m x k, "
          "n x k and m x n, with m and n at least 8",
          source, a.row, a.column, b.row, b.column, c.row, c.column);
    std::tie(mma.m, mma.n, mma.k) = std::tuple(a.row, b.row, a.column);
    if (route == "nvvm" && (mma.m != 16 || mma.n != 8 || mma.k != 16))
      object("code.route", "that multiplies by mma.sync of 16 x 8 x 16; keep NVIDIA's `mma`");
    if (route != "nvvm")
      return mma;
    auto isWith = [&](const char *name) { return std::ranges::count(list("mma.with"), name) > 0; };
    mma.hasLdmatrix = isWith("ldmatrix");
    mma.hasCpAsync = isWith("cp.async");
    // No later chip runs wgmma, so a description that is `like` sm_90 need not take it away.
    mma.hasWgmma = isWith("wgmma") && text("chip") == "sm_90";
    mma.hasTma = isWith("tma") && mma.hasWgmma;
    mma.hasFp8 = isWith("fp8");
    return mma;
  }

private:
  static codegen::Offset extentOf(const codegen::FragmentLayout &layout) {
    using codegen::FragmentLayout;
    return FragmentLayout::placeOf(layout.lanes, -1) +
           FragmentLayout::placeOf(layout.registers, -1) + codegen::Offset{1, 1};
  }

  codegen::FragmentLayout fragment(std::string_view name, std::string_view axes) const {
    std::string lanes = fmt::format("mma.{}.lanes", name);
    std::string registers = fmt::format("mma.{}.registers", name);
    std::set<std::string> seen;
    auto stepsOf = [&](const std::string &key) {
      std::vector<codegen::Offset> steps;
      for (const std::string &step : list(key)) {
        if (axes.find(step[0]) == std::string_view::npos || !seen.insert(step).second)
          object(key,
                 fmt::format("{} takes steps along {} and {}, each once", name, axes[0], axes[1]));
        codegen::Offset down{std::stoll(step.substr(1)), 0};
        steps.push_back(step[0] == axes[0] ? down : down.transposed());
      }
      return steps;
    };
    codegen::FragmentLayout layout{stepsOf(lanes), stepsOf(registers)};
    if (int64_t{1} << layout.lanes.size() != count("warp_width"))
      object(lanes, fmt::format("a warp of {} needs a step for each bit of a lane's number; "
                                "`mma: none` does without tensor cores",
                                count("warp_width")));
    codegen::Offset extent = extentOf(layout);
    if (extent.row * extent.column != layout.size() * count("warp_width"))
      object(registers, "with the lanes' steps that leaves gaps in the fragment");
    return layout;
  }

  [[noreturn]] void object(std::string_view key, std::string_view objection) const {
    throw InputError("{}: {} is {}, but {}", source, key, fmt::join(list(key), ", "), objection);
  }

  void checkRoute() const {
    std::string route = text("code.route");
    if (route.empty())
      return;
    for (const auto &[key, items] : settings)
      if (key.starts_with("code.") && key != "code.route" &&
          (key == "code.mma" ? route == "nvvm" : (route == "source") == (key == "code.features")))
        object(key, fmt::format("the route {} has no use for it; set it to none", route));
    // LLVM goes by the chip, and a shuffle across another width would give wrong sums.
    int64_t width = route == "rocdl" && text("chip").starts_with("gfx9") ? 64 : 32;
    if (route != "source" && count("warp_width") != width)
      object("warp_width", fmt::format("LLVM's code for {} has warps of {}", text("chip"), width));
  }

  const Settings &settings;
  const std::string &source;
};

} // namespace

bool isSection(std::string_view name) { return !namesIn(fmt::format("{}.", name)).empty(); }

Items readKey(const std::string &key, recipe::Node node, const recipe::Origin &origin) {
  auto form = forms().find(key);
  if (form == forms().end())
    form = forms().find(sectionOf(key) + "*");
  Value value(key, node, origin);
  bool isOpen = forms().contains(key + ".*");
  if (isSection(key) && !value.means("none"))
    value.refuse(isOpen ? "a map from names to text"
                        : fmt::format("a map with some of the keys {}",
                                      fmt::join(namesIn(key + "."), ", ")));
  if (form == forms().end() && !isSection(key))
    throw InputError("{}: {} is no key of a target description; beside it there are {}",
                     origin.place, key, fmt::join(namesIn(sectionOf(key)), ", "));
  if (node.kind == recipe::Node::Kind::Null && !isOpen)
    value.refuse("given a value, or `none` to take it away");
  if (value.means("none") && !(node.quoted && key.find("environment.") != std::string::npos))
    return {};
  if (key == "code.arguments" && node.kind != recipe::Node::Kind::List)
    value.refuse("a list with an item for each argument, since no shell splits it");
  if (!form->second.isList || value.kind() != recipe::Node::Kind::List)
    return {form->second.read(value)};
  Items items;
  for (Value &item : value.items("a list that is not empty"))
    items.push_back(form->second.read(item));
  return items;
}

codegen::GpuDescription describeGpu(const Settings &settings, const std::string &source) {
  Reading keys(settings, source);
  keys.checkWhole();
  using Route = codegen::CodeDescription::Route;
  std::string route = keys.text("code.route");
  return {.chip = keys.text("chip"),
          .warpWidth = keys.count("warp_width"),
          .maxBlockThreads = keys.count("block_threads", 1024),
          .sharedBytes = static_cast<int64_t>(keys.bytes("shared_memory")),
          .dynamicSharedBytes =
              route == "nvvm" ? static_cast<int64_t>(keys.bytes("dynamic_shared_memory")) : 0,
          .multiprocessors = keys.count("multiprocessors"),
          .usableBytes = keys.bytes("memory"),
          .communicatorBytes = keys.bytes("communicator_memory", 256 << 20),
          .peerBytes = keys.bytes("peer_memory"),
          .peakF32Flops = keys.number("tflops.f32") * 1e12,
          .peakBf16Flops = keys.number("tflops.bf16") * 1e12,
          .peakFp8Flops = keys.number("tflops.fp8") * 1e12,
          .fp8Encoding = keys.has("fp8_encoding") ? keys.text("fp8_encoding") : "e4m3",
          .hasFp8Tensors = keys.has("products.fp8"),
          .hasFp8Blocks = keys.text("products.fp8") == "block",
          .hasGemmLibrary = keys.has("products.library"),
          .hasStridedAddends = keys.text("products.library") == "cublaslt",
          .hasGroupedGemmLibrary = keys.has("experts.library"),
          .groupedGemmIsDated = keys.text("experts.dated") == "true",
          .hasAttentionLibrary = keys.has("attention.library"),
          .hasLatentAttention = keys.text("attention.latent") == "true",
          .leavesHalfTileUnmasked = keys.text("attention.unmasked_half_tile") == "true",
          .mma = keys.mma(),
          .code = {.route = route == "nvvm"     ? Route::Nvvm
                            : route == "rocdl"  ? Route::Rocdl
                            : route == "source" ? Route::Source
                                                : Route::None,
                   .features = keys.text("code.features"),
                   .headers = keys.list("code.headers"),
                   .bf16Type = keys.text("code.bf16_type"),
                   .bf16Rounding = keys.text("code.bf16_rounding"),
                   .shuffle = keys.text("code.shuffle"),
                   .mma = keys.text("code.mma")},
          .settings = settings};
}

} // namespace lfc::targets
