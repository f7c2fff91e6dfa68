#include "runtime/train/Metrics.h"
#include "runtime/support/Json.h"
#include "runtime/support/Subprocess.h"

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

namespace lfc::test {
namespace {

TEST(Metrics, NoneIsDroppedHoweverManyThereAre) {
  std::vector<std::string> names(200);
  std::vector<runtime::Metric> metrics;
  for (std::string &name : names) {
    name = fmt::format("auxiliary_loss_{:03}", metrics.size());
    metrics.push_back({name, 0.5F});
  }
  lfc::TemporaryFolder folder;
  runtime::MetricsFile(folder / "metrics.jsonl", 0)
      .append({.step = 1, .seconds = 1, .metrics = metrics, .validationLoss = 2});

  nlohmann::json line = readJsonObject(folder / "metrics.jsonl");
  std::string events = readFile(*std::filesystem::directory_iterator(folder / "tensorboard"));
  for (const std::string &name : names) {
    EXPECT_EQ(line[name], 0.5);
    EXPECT_THAT(events, testing::HasSubstr(name));
  }
  EXPECT_EQ(line["val_loss"], 2);
}

} // namespace
} // namespace lfc::test
