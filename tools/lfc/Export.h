#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lfc::driver {

/// In a Megatron checkpoint that lfc wrote, the folder with the model's config and tokenizer.
inline constexpr const char *folderOfConfig = "huggingface";

/// A 0 or an empty list stands for the default, which depends on the model.
struct MegatronLayout {
  int64_t tp = 1, pp = 1, chunks = 1, ep = 1, expertTp = 0;
  std::vector<int64_t> layers; ///< of each stage
  int64_t paddedVocabulary = 0;
  std::string spec = "te"; ///< or local, mindspeed
  bool groupedExperts = false, allowsMismatch = false;
};

struct ExportOptions {
  std::string run, output;
  std::string type = "auto"; ///< or bf16, f16, f32
  bool adapterAlone = false;
  std::optional<std::string> base;
  std::string format = "huggingface"; ///< or megatron
  MegatronLayout layout;
};

struct TrainedModel;

/// The folder in the cache that has an adapter merged into its base, with nothing rounded.
std::filesystem::path mergeIntoCache(const TrainedModel &model);

/// Writes a folder to serve or a Megatron checkpoint, a tensor at a time.
void exportModel(const ExportOptions &options);

} // namespace lfc::driver
