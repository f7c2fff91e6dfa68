#include "runtime/weights/ModelFolder.h"
#include "runtime/weights/SaveTensors.h"
#include "runtime/weights/TensorFiles.h"
#include "test/runtime/Fixtures.h"
#include "test/runtime/Storage.h"
#include "test/runtime/ToyModel.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

namespace lfc::test {
namespace {

using namespace runtime;
using testing::ElementsAre;
using testing::HasSubstr;

ArtifactFile twoTensors() {
  StorageBuilder storage;
  storage.addBucket({0}, {});
  storage.addParameter("base.embed", {2, 2}).aliases = {"head"};
  storage.addParameter("base.norm", {2});
  storage.artifact.model->base_prefix = "base.";
  storage.artifact.model->ignored_suffixes = {".mask"};
  return storage.finish();
}

class Weights : public testing::Test {
protected:
  uint64_t load() {
    return TensorFiles(temp.path(), masterWeights(*artifact), soleJob()).read(&device);
  }
  uint64_t save(Device &source, const SaveLimits &limits = {}) {
    return saveTensors(temp.path(), masterWeights(*artifact), source, soleJob(), limits);
  }
  uint64_t load(const std::vector<RawTensor> &tensors) {
    writeRawSafetensors(temp / "model.safetensors", tensors);
    return load();
  }
  std::string refusal(const std::vector<RawTensor> &tensors) {
    return errorOf([&] { load(tensors); });
  }
  std::string refusal() {
    return errorOf([&] { load(); });
  }
  void writeIndex(const std::string &embedShard, const std::string &normShard) {
    put(temp / "model.safetensors.index.json",
        fmt::format(R"({{"weight_map": {{"base.embed": "{}", "base.norm": "{}"}}}})", embedShard,
                    normShard));
  }
  static RawTensor named(RawTensor tensor, const std::string &name) {
    tensor.name = name;
    return tensor;
  }

  TempFolder temp;
  ArtifactFile artifact = twoTensors();
  MemoryDevice device{std::vector<float>(6)};
  RawTensor embed{"base.embed", "F32", {2, 2}, bytesOf<float>({1, 2, 3, 4})};
  RawTensor norm{"base.norm", "F32", {2}, bytesOf<float>({0.5, -2})};
};

TEST_F(Weights, WidensHalfTypes) {
  load({{"base.embed", "F16", {2, 2}, bytesOf<uint16_t>({0x3C00, 0xFBFF, 0x0001, 0x83FF})},
        {"base.norm", "BF16", {2}, bytesOf<uint16_t>({0x3F00, 0xC049})}});
  EXPECT_THAT(device.values, ElementsAre(1, -65504, 0x1p-24, -1023 * 0x1p-24, 0.5, -3.140625));
}

TEST_F(Weights, WidensFp8ByTheScaleOfEachBlock) {
  RawTensor codes{"base.embed", "F8_E4M3", {2, 2}, bytesOf<uint8_t>({0x38, 0xFE, 0x01, 0x4D})};
  RawTensor scales{"base.embed_scale_inv", "F32", {1, 2}, bytesOf<float>({2, 0.5})};
  auto setBlock = [&](const char *size) {
    put(temp / "config.json",
        fmt::format(R"({{"quantization_config": {{"weight_block_size": {}}}}})", size));
  };
  setBlock("[3, 1]");
  load({codes, scales, norm});
  EXPECT_THAT(device.values, ElementsAre(2, -224, 0x1p-8, 3.25, 0.5, -2));

  EXPECT_THAT(refusal({codes, norm}), HasSubstr("in base.embed_scale_inv"));
  EXPECT_THAT(refusal({embed, scales, norm}), HasSubstr("hold base.embed_scale_inv"));
  EXPECT_THAT(refusal({{"base.embed", "F8_E4M3", {2, 2}, "000\x7F"}, scales, norm}),
              HasSubstr("NaN"));
  setBlock("[1, 2]");
  EXPECT_THAT(refusal({codes, scales, norm}), HasSubstr("needs [2, 1]"));
  setBlock("[0, 1]");
  EXPECT_THAT(refusal({codes, scales, norm}), HasSubstr("but has [0,1]"));
}

TEST_F(Weights, TheFingerprintFollowsValuesAlone) {
  uint64_t plain = load({embed, norm});
  EXPECT_THAT(device.values, ElementsAre(1, 2, 3, 4, 0.5, -2));
  EXPECT_EQ(load({named(norm, "norm"), named(embed, "embed"), {"h.mask", "BOOL", {1}, "x"}}),
            plain);
  EXPECT_EQ(load({named(embed, "head"), norm}), plain);
  EXPECT_EQ(load({embed, named(embed, "head"), norm}), plain);
  EXPECT_EQ(load({embed, {"base.norm", "BF16", {2}, bytesOf<uint16_t>({0x3F00, 0xC000})}}), plain);
  EXPECT_NE(load({embed, {"base.norm", "F32", {2}, bytesOf<float>({-2, 0.5})}}), plain);
}

TEST_F(Weights, RefusesTensorsThatAreNotTheModels) {
  EXPECT_THAT(refusal({embed}), HasSubstr("lack base.norm"));
  EXPECT_THAT(refusal({embed, norm, named(norm, "extra")}), HasSubstr("hold extra"));
  EXPECT_THAT(refusal({embed, named(embed, "base.norm")}),
              testing::ContainsRegex(R"(base.norm in .* has shape \[2, 2\], .* needs \[2\])"));
  EXPECT_THAT(refusal({embed, {"base.norm", "I8", {2}, "ab"}}), HasSubstr("is I8"));
  EXPECT_THAT(refusal({embed, {"base.norm", "F16", {2}, bytesOf<uint16_t>({0, 0x7C00})}}),
              HasSubstr("infinity"));
  EXPECT_THAT(refusal({embed, norm, {"head", "F32", {2, 2}, bytesOf<float>({1, 2, 3, 5})}}),
              HasSubstr("base.embed and head differ"));
}

TEST_F(Weights, FollowsTheArtifactsRenamingsAndFusedTensors) {
  StorageBuilder storage;
  storage.addBucket({0}, {});
  for (const char *name : {"base.saved.b", "base.saved.a"})
    storage.addParameter(name, {1, 2}).fused_name = "base.saved.both";
  storage.addParameter("base.norm", {2});
  storage.artifact.model->base_prefix = "base.";
  append(storage.artifact.model->renamings) = {{}, "saved.", "loaded."};
  artifact = storage.finish();

  RawTensor first{"base.saved.b", "F32", {1, 2}, bytesOf<float>({1, 2})};
  uint64_t apart = load({first, {"base.saved.a", "F32", {1, 2}, bytesOf<float>({3, 4})}, norm});
  RawTensor fused{"base.loaded.both", "F32", {2, 1, 2}, embed.bytes};
  EXPECT_EQ(load({fused, norm}), apart);
  EXPECT_EQ(load({named(fused, "loaded.both"), norm}), apart);
  EXPECT_THAT(refusal({fused, first, norm}), HasSubstr("base.saved.b twice"));
  EXPECT_THAT(refusal({named(embed, fused.name), norm}), HasSubstr("[experts, outputs, inputs]"));
}

TEST_F(Weights, OnlyMeaningfulKeysOfAConfigMustMatch) {
  StorageBuilder storage;
  storage.addBucket({0}, {});
  storage.addParameter("base.norm", {2});
  storage.artifact.model->config =
      R"({"a": 1, "b": NaN, "c": 2, "d": 3, "drop": 0, "transformers_version": "5"})";
  storage.artifact.model->equivalent_values = R"({"c": [5], "d": [null]})";
  artifact = storage.finish();
  put(temp / "config.json", R"({"a": 1.0, "b": NaN, "c": 5, "drop": 0.1, "dtype": "float16"})");
  auto check = [&](const char *overrides) {
    checkModelConfig(temp.path(), overrides, *(*artifact).model());
  };
  EXPECT_NO_THROW(check(R"({"drop": 0.0})"));
  std::string message = errorOf([&] { check(R"({"window": null, "c": 6})"); });
  EXPECT_THAT(message, HasSubstr("c is 6, but the artifact has 2"));
  EXPECT_THAT(message, HasSubstr("drop is 0.1, but the artifact has 0"));
  EXPECT_THAT(message, HasSubstr("window is null, but the artifact has absent"));
}

TEST_F(Weights, RefusesMalformedFiles) {
  load({embed, norm});
  std::string path = temp / "model.safetensors";
  std::string whole = get(path);
  for (size_t size = 0; size < whole.size(); ++size) {
    put(path, whole.substr(0, size));
    EXPECT_THAT(refusal(), HasSubstr("truncated"));
  }
  put(path, whole + "x");
  EXPECT_THAT(refusal(), HasSubstr("past its last tensor"));
  put(path, whole.replace(whole.find("[16, 24]"), 8, "[ 8, 16]"));
  EXPECT_THAT(refusal(), HasSubstr("overlap"));
  EXPECT_THAT(refusal({{"a", "F32", {3}, "12345678"}}), HasSubstr("does not fit its shape"));
  EXPECT_THAT(refusal({{"a", "F32", {int64_t{1} << 62}, ""}}), HasSubstr("does not fit its shape"));
  EXPECT_THAT(refusal({{"a", "F32", {-1}, "1234"}}), HasSubstr("lacks a valid"));
}

TEST_F(Weights, ReadsOnlyTheShardsThatAreInTheFolder) {
  writeRawSafetensors(temp / "a", {embed});
  writeRawSafetensors(temp / "b", {norm});
  writeIndex("a", "b");
  load();
  EXPECT_THAT(device.values, ElementsAre(1, 2, 3, 4, 0.5, -2));
  writeIndex("a", "a");
  EXPECT_THAT(refusal(), HasSubstr("lacks it"));
  writeIndex("b", "a");
  EXPECT_THAT(refusal(), HasSubstr("does not say so"));
  writeIndex("a", "c");
  EXPECT_THAT(refusal(), HasSubstr("/c: No such file"));
  writeIndex("a", temp / "b");
  EXPECT_THAT(refusal(), HasSubstr("in the same folder"));
}

TEST_F(Weights, WritesShardsPastALimit) {
  MemoryDevice original({0, 1, 2, 3, 10, 11});
  save(original, {.fileBytes = 20});
  EXPECT_THAT(get(temp / "model.safetensors.index.json"),
              HasSubstr(R"("base.norm": "model-00002-of-00002.safetensors")"));
  load();
  EXPECT_THAT(device.values, ElementsAre(0, 1, 2, 3, 10, 11));
}

TEST_F(Weights, ALargeTensorMakesTheRoundTripInPieces) {
  constexpr int64_t count = 2'500'001;
  StorageBuilder storage;
  storage.addBucket({0}, {});
  storage.addParameter("big", {count});
  artifact = storage.finish();
  MemoryDevice original{std::vector<float>(count)};
  std::iota(original.values.begin(), original.values.end(), 0);
  device.values.resize(count);
  takeLargestAllocation();
  uint64_t saved = save(original);
  EXPECT_EQ(load(), saved);
  EXPECT_TRUE(device.values == original.values);
  EXPECT_LE(takeLargestAllocation(), 4 << 20);
}

TEST_F(Weights, OneRankWritesTheBytesOfFormatVersion1) {
  fs::path fixture = LFC_FIXTURES "/checkpoint-v1";
  artifact = ArtifactFile::fromBytes(packArtifact(toyArtifact()), "toy");
  device.values.resize(3 * toyVocabulary);
  for (const auto &[table, file] :
       {std::pair(masterWeights(*artifact), "model.safetensors"),
        std::pair(optimizerState(*artifact), "optimizer/state.safetensors")}) {
    fs::path path = fixture / file;
    TensorFiles(path.parent_path(), table, soleJob()).read(&device);
    saveTensors(temp.path(), table, device, soleJob());
    EXPECT_TRUE(get(temp / path.filename()) == get(path)) << file;
  }
}

TEST_F(Weights, NeverSavesWhatIsNotFinite) {
  device.values[5] = NAN;
  EXPECT_THAT(errorOf<RunError>([&] { save(device); }), HasSubstr("base.norm has overflowed"));
}

} // namespace
} // namespace lfc::test
