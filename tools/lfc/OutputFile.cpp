#include "tools/lfc/OutputFile.h"

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/support/Error.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <fstream>

namespace lfc::driver {
namespace fs = std::filesystem;
namespace {

/// The hub's cache is made of links, so both ends of one count.
bool liesIn(const fs::path &file, const fs::path &folder) {
  std::error_code ignored;
  for (const fs::path &place :
       {fs::canonical(file), fs::canonical(fs::absolute(file).parent_path())})
    if (*place.lexically_relative(fs::canonical(folder)).begin() != "..")
      return true;
  return std::ranges::any_of(fs::directory_iterator(folder, ignored), [&](const fs::path &entry) {
    return fs::equivalent(file, entry, ignored);
  });
}

} // namespace

void checkIsNoInput(const fs::path &output, const std::vector<fs::path> &inputs,
                    const FileTest &isEarlierResult) {
  std::error_code ignored;
  if (!fs::is_regular_file(output, ignored))
    return;
  for (const fs::path &input : inputs)
    if (fs::is_directory(input, ignored)
            ? liesIn(output, input) && !(isEarlierResult && isEarlierResult(output))
            : fs::equivalent(output, input, ignored))
      throw InputError(
          "the output would replace {}, but this command reads {}; choose another name",
          output.string(), input.string());
}

bool mayBeArtifact(const fs::path &file) {
  std::array<char, 8> start = {};
  std::ifstream(file).read(start.data(), start.size());
  return schema::ArtifactBufferHasIdentifier(start.data()) ||
         fnmatch("*.@(lfc|mlir|ll|ptx|cu)", file.c_str(), FNM_EXTMATCH) == 0;
}

} // namespace lfc::driver
