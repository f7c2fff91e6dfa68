// Saving and loading on many ranks.

#include "runtime/artifact/Mesh.h"
#include "runtime/weights/SaveTensors.h"
#include "runtime/weights/TensorFiles.h"
#include "test/runtime/Fixtures.h"
#include "test/runtime/Storage.h"
#include "test/runtime/ThreadJob.h"

#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <numeric>
#include <random>
#include <set>

namespace lfc::test {
namespace {

using namespace runtime;
using namespace testing;
using schema::CutT;

class Dice {
public:
  explicit Dice(uint32_t seed) : engine(seed) {}
  uint32_t between(uint32_t least, uint32_t most) { return least + engine() % (most - least + 1); }

  /// Moves some of `items` to the result, in any order.
  std::vector<uint32_t> takeSome(std::vector<uint32_t> &items, uint32_t least = 0) {
    std::vector<uint32_t> taken(between(least, std::min<size_t>(items.size(), 2)));
    for (uint32_t &item : taken) {
      std::swap(items[between(0, items.size() - 1)], items.back());
      item = items.back();
      items.pop_back();
    }
    return taken;
  }

private:
  std::mt19937 engine;
};

CutT randomCut(Dice &dice, uint32_t dimension, int64_t size, std::vector<uint32_t> axes,
               int64_t parts) {
  CutT cut{{}, dimension, std::move(axes)};
  for (; size > 0; size -= cut.runs.back()) {
    cut.runs.push_back(dice.between(0, 1) ? size : dice.between(1, size));
    cut.blocks.push_back((cut.runs.back() + parts - 1) / parts + dice.between(0, 4) / 2);
  }
  return cut;
}

StorageBuilder randomLayout(Dice &dice, const std::vector<Shape> &shapes) {
  std::vector<uint32_t> mesh = {dice.between(1, 3), dice.between(1, 3), dice.between(1, 2),
                                dice.between(1, 2)};
  StorageBuilder layout(mesh);
  std::vector<uint32_t> unsharded;
  for (size_t index = 0; index < shapes.size(); ++index) {
    if (index == 0 || dice.between(0, 2) == 0) {
      std::vector<uint32_t> pipelineRanks(mesh[0]);
      std::iota(pipelineRanks.begin(), pipelineRanks.end(), 0);
      pipelineRanks = dice.takeSome(pipelineRanks, 1);
      unsharded = {1, 2, 3};
      layout.addBucket(pipelineRanks, dice.takeSome(unsharded));
    }
    std::vector<uint32_t> unused = unsharded;
    std::vector<CutT> cuts;
    for (uint32_t dimension = shapes[index].size(); dimension-- > 0;) {
      if (dice.between(0, 1) == 0)
        continue;
      std::vector<uint32_t> axes = dice.takeSome(unused);
      cuts.push_back(
          randomCut(dice, dimension, shapes[index][dimension], axes, layout.countOver(axes)));
    }
    schema::ParameterT &parameter = layout.addParameter(fmt::format("tensor{}", index),
                                                        shapes[index], cuts, dice.between(0, 3));
    parameter.home_axes = dice.takeSome(unused);
    parameter.home = dice.between(0, layout.countOver(parameter.home_axes) - 1);
  }
  return layout;
}

/// A layout with a device for each rank.
struct Cluster {
  Cluster(StorageBuilder builder, bool filled)
      : layout(std::move(builder)), artifact(layout.finish()) {
    for (int rank = 0; rank < rankCount(*artifact); ++rank) {
      devices.emplace_back(layout.arenaOf(rank));
      if (!filled)
        std::ranges::fill(devices.back().values, 0);
    }
  }

  /// The fingerprint that `work` returns, which must be the same on all ranks.
  uint64_t onEachRank(const std::function<uint64_t(Job &, Device &)> &work) {
    std::vector<uint64_t> results(devices.size());
    largestMessage = runRanks(rankCount(*artifact), [&](Job &job) {
      results[job.rank()] = work(job, devices[job.rank()]);
    });
    EXPECT_THAT(results, Each(results[0]));
    return results[0];
  }
  uint64_t save(const fs::path &folder, const SaveLimits &limits, decltype(masterWeights) table) {
    return onEachRank([&](Job &job, Device &device) {
      return saveTensors(folder, table(*artifact), device, job, limits);
    });
  }
  uint64_t load(const fs::path &folder, uint64_t pieceElements, decltype(masterWeights) table) {
    return onEachRank([&](Job &job, Device &device) {
      return TensorFiles(folder, table(*artifact), job, pieceElements).read(&device);
    });
  }

  StorageBuilder layout;
  ArtifactFile artifact;
  std::vector<MemoryDevice> devices;
  size_t largestMessage = 0;
};

/// Two pipeline ranks with four 64 x `width` matrices each, cut by rows over two ranks, and sharded
/// over two more, or else replicated.
StorageBuilder eightRanks(int64_t width, bool sharded = true) {
  StorageBuilder layout({2, 2, 2});
  for (uint32_t stage : {0, 1}) {
    layout.addBucket({stage}, sharded ? std::vector<uint32_t>{1} : std::vector<uint32_t>{});
    for (int index = 0; index < 4; ++index)
      layout.addParameter(fmt::format("w{}{}", stage, index), {64, width},
                          {{{}, 0, {2}, {64}, {32}}});
  }
  return layout;
}

constexpr SaveLimits allWrite{.writerBytes = 1, .pieceElements = 100};

uint64_t bytesReadByThisThread() {
  std::string key;
  uint64_t bytes = 0;
  std::ifstream("/proc/thread-self/io") >> key >> bytes;
  return bytes;
}

TEST(Shards, AnyLayoutLoadsWhatAnyOtherSaved) {
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    std::vector<Shape> shapes(dice.between(1, 7));
    StorageBuilder whole;
    whole.addBucket({0}, {});
    for (size_t index = 0; index < shapes.size(); ++index) {
      shapes[index].resize(dice.between(0, 3));
      std::ranges::generate(shapes[index], [&] { return dice.between(1, 9); });
      whole.addParameter(fmt::format("tensor{}", index), shapes[index]);
    }
    Cluster writers(randomLayout(dice, shapes), /*filled=*/true);
    Cluster readers(randomLayout(dice, shapes), /*filled=*/false);
    Cluster single(std::move(whole), /*filled=*/false);
    SaveLimits limits{dice.between(1, 3000), dice.between(1, 300),
                      static_cast<int>(dice.between(1, 12)), dice.between(3, 90)};

    TempFolder temp;
    for (auto table : {masterWeights, optimizerState}) {
      uint64_t saved = writers.save(temp.path(), limits, table);
      EXPECT_LE(writers.largestMessage, limits.pieceElements * sizeof(float));
      EXPECT_EQ(readers.load(temp.path(), dice.between(1, 90), table), saved);
      EXPECT_EQ(single.load(temp.path(), defaultPieceElements, table), saved);
    }
    for (const Cluster *cluster : {&readers, &single})
      for (size_t rank = 0; rank < cluster->devices.size(); ++rank)
        ASSERT_EQ(cluster->devices[rank].values, cluster->layout.arenaOf(rank)) << rank;
  }
}

TEST(Shards, ExpertsShareAPlaceOnDifferentRanks) {
  auto experts = [](uint32_t homes, uint32_t shards) {
    StorageBuilder layout({1, shards, homes});
    layout.addBucket({0}, {1});
    for (uint32_t expert = 0, share = 4 / homes; expert < 4; ++expert) {
      schema::ParameterT &parameter = layout.addParameter(fmt::format("e{}", expert), {3, 5});
      parameter.home_axes = {2};
      parameter.home = expert / share;
      parameter.offset = uint64_t{15} * (expert % share);
    }
    return layout;
  };
  Cluster writers(experts(4, 1), /*filled=*/true), readers(experts(2, 3), /*filled=*/false);
  TempFolder temp;
  for (auto table : {masterWeights, optimizerState}) {
    uint64_t saved = writers.save(temp.path(), allWrite, table);
    EXPECT_EQ(readers.load(temp.path(), 4, table), saved);
  }
  for (size_t rank = 0; rank < readers.devices.size(); ++rank)
    EXPECT_EQ(readers.devices[rank].values, readers.layout.arenaOf(rank)) << rank;
}

TEST(Shards, AStackStaysInOneFileWhateverTheLimits) {
  using enum schema::Stacking;
  for (schema::Stacking order : {OutputMajor, InputMajor, Interleaved}) {
    auto experts = [&](uint32_t homes, uint32_t shards) {
      StorageBuilder layout({1, shards, homes});
      layout.artifact.model->stacking = order;
      for (uint32_t stack = 0; stack < 3; ++stack) {
        layout.addBucket({0}, {1});
        for (uint32_t matrix = 0, share = 8 / homes; matrix < 8; ++matrix) {
          auto &parameter = layout.addParameter(fmt::format("m{}.{}", stack, matrix), {3, 19});
          parameter.fused_name = fmt::format("s{}", stack);
          parameter.fused_parts = 2;
          parameter.home_axes = {2};
          parameter.home = matrix / share;
          parameter.offset = uint64_t{57} * (matrix % share);
        }
      }
      return layout;
    };
    Cluster writers(experts(4, 2), /*filled=*/true), readers(experts(2, 3), /*filled=*/false);
    TempFolder temp;
    uint64_t saved = writers.save(
        temp.path(), {.fileBytes = 500, .writerBytes = 1, .pieceElements = 10}, masterWeights);
    StoredTensors stored = listSafetensors(temp.path(), "model");
    EXPECT_EQ(stored.size(), 3);
    EXPECT_EQ(stored.at("s1").shape, (order == OutputMajor ? Shape{4, 6, 19} : Shape{4, 19, 6}));
    EXPECT_NE(stored.at("s0").file, stored.at("s1").file);
    EXPECT_EQ(readers.load(temp.path(), 4, masterWeights), saved);
    saved = writers.save(temp.path(), allWrite, optimizerState);
    EXPECT_EQ(readers.load(temp.path(), 4, optimizerState), saved);
    for (size_t rank = 0; rank < readers.devices.size(); ++rank)
      EXPECT_EQ(readers.devices[rank].values, readers.layout.arenaOf(rank)) << rank;
  }
}

TEST(Shards, EachFileHasOneWriter) {
  Cluster cluster(eightRanks(8), /*filled=*/true);
  TempFolder temp;
  cluster.onEachRank([&](Job &job, Device &device) {
    fs::path own = temp / std::to_string(job.rank());
    fs::create_directory(own);
    return saveTensors(own, masterWeights(*cluster.artifact), device, job, allWrite);
  });
  std::set<std::string> expected = {"0/model.safetensors.index.json"}, found;
  for (int rank = 0; rank < 8; ++rank)
    expected.insert(fmt::format("{}/model-{:05}-of-00008.safetensors", rank, rank + 1));
  for (const fs::directory_entry &entry : fs::recursive_directory_iterator(temp.path()))
    if (entry.is_regular_file())
      found.insert(entry.path().lexically_relative(temp.path()));
  EXPECT_EQ(found, expected);
}

TEST(Shards, SpareTensorsAreWrittenByTheirKeepersAndComeBack) {
  StorageBuilder layout = eightRanks(8);
  layout.artifact.model->spare_prefixes = {"spare."};
  Cluster cluster(std::move(layout), /*filled=*/true);
  TempFolder temp;
  std::vector<float> values(250);
  std::iota(values.begin(), values.end(), 1);
  uint64_t saved = cluster.onEachRank([&](Job &job, Device &device) {
    SpareTensors spare = {{"spare.a", {250}, 6}, {"spare.b", {10, 25}, 3}};
    for (SpareTensor &tensor : spare)
      if (tensor.keeper == job.rank())
        tensor.values = values;
    TensorTable table = masterWeights(*cluster.artifact);
    table.add(spare);
    return saveTensors(temp.path(), table, device, job, allWrite);
  });

  std::vector<SpareTensors> kept(8);
  uint64_t loaded = cluster.onEachRank([&](Job &job, Device &device) {
    return TensorFiles(temp.path(), masterWeights(*cluster.artifact), job, 100)
        .read(&device, &kept[job.rank()]);
  });
  EXPECT_EQ(loaded, saved);
  for (int rank = 0; rank < 8; ++rank) {
    std::vector<float> own = rank == 0 ? values : std::vector<float>();
    EXPECT_THAT(kept[rank], ElementsAre(FieldsAre("spare.a", Shape{250}, 0, own),
                                        FieldsAre("spare.b", Shape{10, 25}, 0, own)));
  }
}

TEST(Shards, OnlyTheFirstReplicaIsRead) {
  Cluster cluster(eightRanks(8, /*sharded=*/false), /*filled=*/true);
  TempFolder temp;
  cluster.save(temp.path(), allWrite, masterWeights);
  for (int rank = 0; rank < 8; ++rank)
    EXPECT_EQ(cluster.devices[rank].downloadedBytes, rank % 4 < 2 ? 4 * 32 * 8 * 4 : 0) << rank;
}

TEST(Shards, NoRankHoldsOrReadsMoreThanItsShare) {
  constexpr uint64_t tensorBytes = sizeof(float) * 64 * 256, pieceElements = 2048;
  Cluster writers(eightRanks(256), /*filled=*/true), readers(eightRanks(256), /*filled=*/false);
  TempFolder temp;
  takeLargestAllocation();
  writers.save(temp.path(), {.writerBytes = 1, .pieceElements = pieceElements}, masterWeights);
  std::vector<uint64_t> read(8);
  readers.onEachRank([&](Job &job, Device &device) {
    TensorFiles files(temp.path(), masterWeights(*readers.artifact), job, pieceElements);
    uint64_t before = bytesReadByThisThread();
    uint64_t fingerprint = files.read(&device);
    read[job.rank()] = bytesReadByThisThread() - before;
    return fingerprint;
  });
  EXPECT_LE(takeLargestAllocation(), 2 * pieceElements * sizeof(float));
  if (read[0] == 0)
    GTEST_SKIP() << "this kernel does not count what a thread reads";
  // Of the eight tensors, a rank checks one, and stores one's worth, which may include a half of
  // it.
  EXPECT_THAT(read, Each(AllOf(Ge(tensorBytes * 3 / 2), Le(2 * tensorBytes + 1024))));
}

TEST(Shards, AFailedWriterLeavesNobodyWaiting) {
  Cluster cluster(eightRanks(8), /*filled=*/true);
  TempFolder temp;
  fs::create_directory(temp / "model-00006-of-00008.safetensors");
  EXPECT_THAT(errorOf<RunError>([&] { cluster.save(temp.path(), allWrite, masterWeights); }),
              ContainsRegex("^rank 5: cannot write .*00006"));

  TempFolder other;
  cluster.devices[3].values[0] = INFINITY;
  EXPECT_THAT(errorOf<RunError>([&] { cluster.save(other.path(), allWrite, masterWeights); }),
              HasSubstr("w02 has overflowed"));
}

TEST(Shards, EveryTensorIsCheckedBySomeRank) {
  Cluster cluster(eightRanks(8), /*filled=*/true);
  TempFolder temp;
  uint64_t saved = cluster.save(temp.path(), allWrite, masterWeights);
  for (int file = 1; file <= 8; ++file) {
    std::string path = temp / fmt::format("model-{:05}-of-00008.safetensors", file);
    std::string whole = get(path);
    flipLastByte(path);
    EXPECT_NE(cluster.load(temp.path(), 100, masterWeights), saved);
    put(path, whole.substr(0, whole.size() - 4) + bytesOf<float>({NAN}));
    EXPECT_THAT(errorOf([&] { cluster.load(temp.path(), 100, masterWeights); }),
                HasSubstr(path + " holds an infinity or a NaN"));
    put(path, whole);
  }
}

TEST(Shards, SixteenThousandRanksWriteAFewHundredEvenFiles) {
  StorageBuilder layout({16, 128, 8});
  for (uint32_t layer = 0; layer < 128; ++layer) {
    layout.addBucket({layer / 8}, {1});
    for (int index = 0; index < 12; ++index)
      layout.addParameter(fmt::format("{}.{}", layer, index), {16384, 16384},
                          {{{}, 1, {2}, {16384}, {2048}}});
  }
  ArtifactFile artifact = layout.finish();
  TensorTable table = masterWeights(*artifact);
  std::vector<PlannedFile> files = planFiles(table, {});
  std::map<int, size_t> tensorsByWriter;
  for (const PlannedFile &file : files) {
    tensorsByWriter[file.writer] += file.tensors.size();
    for (size_t tensor : file.tensors)
      EXPECT_EQ(file.writer / 1024, tensor / 96) << "a writer is on its tensor's pipeline rank";
  }
  EXPECT_EQ(files.size(), 512);
  EXPECT_THAT(tensorsByWriter, AllOf(SizeIs(256), Each(Pair(_, 6))));
  EXPECT_THAT(Placement::holders(*artifact, *table.entries[96].parameter, {0, 1 << 20}),
              ElementsAre(1024, 1025, 1026, 1027, 1028, 1029, 1030, 1031));
}

} // namespace
} // namespace lfc::test
