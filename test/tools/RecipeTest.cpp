#include "runtime/recipe/Recipe.h"

#include "runtime/recipe/Keys.h"
#include "runtime/recipe/Scalars.h"
#include "runtime/support/Error.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <fstream>
#include <regex>

namespace lfc::recipe {
namespace {

namespace fs = std::filesystem;
using Arguments = std::vector<std::string>;
using testing::HasSubstr;
using testing::Not;

class RecipeTest : public testing::Test {
protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "lfc-recipe-XXXXXX";
    folder = fs::canonical(mkdtemp(pattern.data()));
  }
  void TearDown() override { fs::remove_all(folder); }

  Settings gather(const std::string &yaml, const Arguments &arguments = {}) const {
    std::ofstream(folder / "r.yaml", std::ios::binary) << yaml;
    Settings settings("r");
    settings.addFile(folder / "r.yaml");
    settings.addArguments(arguments);
    return settings;
  }
  Recipe read(const std::string &yaml, const Arguments &arguments = {}) const {
    return gather(yaml, arguments).read();
  }
  std::string refusal(const std::string &yaml, const Arguments &arguments = {}) const {
    try {
      read(yaml, arguments);
    } catch (const InputError &error) {
      return error.what();
    }
    return "accepted";
  }

  fs::path folder;
};

TEST(Scalars, Numbers) {
  EXPECT_EQ(parseNumber("1e-4"), 1e-4);
  EXPECT_EQ(parseNumber("+.5"), 0.5);
  EXPECT_EQ(parseCount("10_000"), 10000U);
  EXPECT_EQ(parseCount("1e4"), 10000U);
  EXPECT_EQ(parseCount("18446744073709551615"), UINT64_MAX);
  for (const char *text :
       {"", "1,5", "1e", "nan", "inf", ".inf", "1e999", "_1", "1_", "+-1", "0x1"})
    EXPECT_EQ(parseNumber(text), std::nullopt) << text;
  for (const char *text : {"-1", "1.5", "18446744073709551616"})
    EXPECT_EQ(parseCount(text), std::nullopt) << text;
}

TEST(Scalars, DurationsAndSizes) {
  EXPECT_EQ(parseDuration("3h50m"), 13800);
  EXPECT_EQ(parseDuration("1d 1.5h"), 91800);
  EXPECT_EQ(parseDuration("3:50:01"), 13801);
  for (const char *text : {"", "30", "3h50", "h", "3:50", "3:60:00", "-1h", "1w"})
    EXPECT_EQ(parseDuration(text), std::nullopt) << text;
  EXPECT_EQ(parseSize("70GiB"), 70ULL << 30);
  EXPECT_EQ(parseSize("70G"), 70ULL << 30);
  EXPECT_EQ(parseSize("1.5 GB"), 1'500'000'000U);
  for (const char *text : {"", "GiB", "1X", "1GiBs", "1BB", "-1GiB", "99999999999TiB"})
    EXPECT_EQ(parseSize(text), std::nullopt) << text;
}

TEST_F(RecipeTest, Defaults) {
  Recipe recipe = read("");
  EXPECT_EQ(recipe.target, "auto");
  EXPECT_EQ(recipe.seqLength, 1024);
  EXPECT_EQ(recipe.microBatchSize, 1);
  EXPECT_EQ(recipe.globalBatchSize, 8);
  EXPECT_EQ(recipe.parallel, Parallelism());
  EXPECT_THAT(recipe.balancing, testing::FieldsAre(std::nullopt, 0, std::nullopt, 0, 0, 0));
  EXPECT_TRUE(recipe.memoryLimit.automatic);
  const runtime::RunOptions &run = recipe.run;
  EXPECT_EQ(run.epochs, 1);
  EXPECT_EQ(run.steps, std::nullopt);
  EXPECT_FALSE(run.from);
  EXPECT_TRUE(run.data.shuffle);
  EXPECT_EQ(run.optimizer.lr, 3e-4);
  EXPECT_EQ(run.optimizer.beta2, 0.95);
  EXPECT_EQ(run.optimizer.eps, 1e-8);
  EXPECT_EQ(run.optimizer.schedule, runtime::Schedule::Cosine);
  EXPECT_EQ(run.output, "runs/r");
  EXPECT_EQ(run.checkpoint.everySeconds, 1800);
}

constexpr const char *everyKey = R"(
model: /m
model_overrides: {a: 1, b: 1e4, c: "1", d: [true, null], e: {f: gelu}}
init: random
from: {checkpoint: /c, optimizer: reset, data: continue}
target: cuda:sm_90
precision: bf16
deterministic: yes
seq_length: 2_048
micro_batch_size: 3
parallel: {dp: 2, zero: 3, tp: 8, sequence: false, tp_y: 4, tp_slices: 5, pp: 6, schedule: GPipe,
  chunks: 7, layers: [1, 0, 2], cp: 9, cp_mode: ulysses, cp_window: 3}
moe: {balance_loss: 0.01, z_loss: 1e-3, bias_update_rate: 0, orthogonality_loss: 0.2,
  capacity_factor: 1.25, mtp_loss: 0.3}
steps: 1e3
time_limit: 3h50m
seed: 1
seeds: {init: 2, data: 3, sampling: 6, attention_dropout: 4, hidden_dropout: 5}
data: {path: [{path: /a b.bin, weight: 0.7}, {weight: 2, path: random}], shuffle: off, validation: 5%}
eval: {every: 6, batches: 7}
optimizer: {lr: 1e-4, betas: [0.8, 0.99], eps: 1e-6, weight_decay: 0, clip_grad_norm: none,
  schedule: wsd, warmup_steps: 8, min_lr: 1e-5, schedule_steps: 900, decay_steps: 9, decay_shape: 1-sqrt}
recompute: full
memory_limit: 70GiB
output: /o
checkpoint: {every: 10, keep: 11, keep_every: 12}
)";

void expectEveryKey(const Recipe &recipe) {
  const runtime::RunOptions &run = recipe.run;
  const runtime::OptimizerOptions &optimizer = run.optimizer;
  EXPECT_EQ(run.model, "/m");
  EXPECT_EQ(run.modelOverrides, R"({"a":1,"b":10000.0,"c":"1","d":[true,null],"e":{"f":"gelu"}})");
  EXPECT_EQ(run.init, runtime::Init::Random);
  ASSERT_TRUE(run.from);
  EXPECT_THAT(*run.from, testing::FieldsAre("/c", false, true));
  EXPECT_THAT(std::tie(recipe.target, recipe.precision, recipe.recompute, recipe.deterministic),
              testing::FieldsAre("cuda:sm_90", "bf16", "full", true));
  EXPECT_THAT(std::tie(recipe.seqLength, recipe.microBatchSize, recipe.globalBatchSize),
              testing::FieldsAre(2048, 3, 12));
  EXPECT_EQ(recipe.parallel,
            (Parallelism{2, 3, 8, false, 4, 5, 6, "gpipe", 7, {1, 0, 2}, 9, "ulysses", 3}));
  EXPECT_THAT(recipe.balancing, testing::FieldsAre(0.01, 1e-3, 0, 0.2, 1.25, 0.3));
  EXPECT_THAT(recipe.memoryLimit, testing::FieldsAre(false, 70ULL << 30));
  EXPECT_THAT(std::tie(run.steps, run.epochs, run.timeLimitSeconds, run.seed, run.output),
              testing::FieldsAre(1000, std::nullopt, 13800, 1U, "/o"));
  EXPECT_THAT(run.seeds, testing::FieldsAre(2U, 3U, 6U, 4U, 5U));
  EXPECT_THAT(run.data, testing::FieldsAre(testing::ElementsAre(testing::FieldsAre("/a b", 0.7),
                                                                testing::FieldsAre("random", 2)),
                                           false, false, std::nullopt, 0.05,
                                           runtime::TooLong::Error, std::nullopt));
  EXPECT_THAT(run.eval, testing::FieldsAre(6, 7));
  EXPECT_THAT(optimizer,
              testing::FieldsAre(1e-4, 0.8, 0.99, 1e-6, 0, std::nullopt, runtime::Schedule::Wsd, 8,
                                 1e-5, 900, 9, runtime::DecayShape::OneMinusSqrt));
  EXPECT_THAT(run.checkpoint, testing::FieldsAre(10, std::nullopt, 11, 12, true));
}

TEST_F(RecipeTest, EveryKeyReachesItsFieldAndSurvivesBeingStored) {
  Settings settings = gather(everyKey);
  expectEveryKey(settings.read());
  expectEveryKey(read(settings.read().run.recipe));
  expectEveryKey(read(settings.toYaml(Phase::Compile), settings.runArguments()));
  EXPECT_THAT(settings.toYaml(Phase::Compile), Not(HasSubstr("seed")));
}

TEST_F(RecipeTest, ALongKeyIsStoredSoThatItReadsBack) {
  for (const std::string &key : {std::string(2000, 'k'), std::string(200, '\1')}) {
    runtime::RunOptions run = read("", {"model_overrides." + key + "=1"}).run;
    EXPECT_GT(run.modelOverrides.size(), 1024U);
    EXPECT_EQ(read(run.recipe).run.modelOverrides, run.modelOverrides);
  }
}

TEST_F(RecipeTest, ArgumentsReplaceOneKeyAtATime) {
  runtime::RunOptions run =
      read("steps: 5\nfrom: {checkpoint: c, data: continue}\noptimizer: {lr: 1, eps: 2}\n"
           "model_overrides: {a: 1, b: 2}",
           {"optimizer.lr=3", "optimizer={weight_decay: 4}", "epochs=0.5", "from=none",
            "model_overrides.b=5", "seed=1", "seed=2"})
          .run;
  EXPECT_EQ(run.optimizer.lr, 3);
  EXPECT_EQ(run.optimizer.eps, 2);
  EXPECT_EQ(run.optimizer.weightDecay, 4);
  EXPECT_EQ(run.steps, std::nullopt);
  EXPECT_EQ(run.epochs, 0.5);
  EXPECT_FALSE(run.from);
  EXPECT_EQ(run.modelOverrides, R"({"a":1,"b":5})");
  EXPECT_EQ(run.seed, 2U);
}

TEST_F(RecipeTest, PathsAreRelativeToWhereTheyAreWritten) {
  setenv("LFC_TEST_ROOT", "/scratch", 1);
  runtime::RunOptions run =
      read("from: ../old/\ndata:\n  path: ${LFC_TEST_ROOT}/web\n  validation: $${held}",
           {"output=2024"})
          .run;
  EXPECT_EQ(run.from->checkpoint, folder.parent_path() / "old");
  EXPECT_EQ(run.data.paths.at(0).path, "/scratch/web");
  EXPECT_EQ(run.data.validationPath, folder / "${held}");
  EXPECT_EQ(run.output, fs::current_path() / "2024");
  EXPECT_EQ(read("", {"output=/try #2"}).run.output, "/try #2");
  EXPECT_EQ(read(run.recipe).run.data.validationPath, folder / "${held}");
}

TEST_F(RecipeTest, AFolderOfDataKeepsItsSlash) {
  runtime::RunOptions run = read(read("data: {path: books/, validation: .}").run.recipe).run;
  EXPECT_EQ(run.data.paths.at(0).path, folder.string() + "/books/");
  EXPECT_EQ(run.data.validationPath, folder.string() + "/");
}

TEST_F(RecipeTest, AFolderGoesBeforeAHubName) {
  EXPECT_EQ(read("model: org/name").hubName, "org/name");
  EXPECT_EQ(read("model: ./name").hubName, std::nullopt);
  fs::create_directories(folder / "org/name");
  EXPECT_EQ(read("model: org/name").hubName, std::nullopt);
  EXPECT_EQ(read("model: org/name").run.model, folder / "org/name");
}

TEST_F(RecipeTest, ReadsFilesAsEditorsSaveThem) {
  std::string utf16 = "\xff\xfe";
  for (char c : std::string("seed: 7\r\n"))
    utf16 += {c, '\0'};
  for (const std::string &text :
       {std::string("\xef\xbb\xbfseed: 7\r\neval:\r\n  every: 2\r\n"), utf16,
        std::string("# old Mac\rseed: 7\r"), std::string("---\nseed: 7 # lucky\ndata:\n---\n"),
        std::string(R"({"seed": 7})"), std::string("<<: {seed: 7, steps: 1}\nsteps: 2")})
    EXPECT_EQ(read(text).run.seed, 7U) << text;
}

TEST_F(RecipeTest, SuggestsTheNearestKey) {
  for (auto [typed, meant] : {std::pair{"seq_lenght", "seq_length"},
                              {"optimiser", "optimizer"},
                              {"lr", "optimizer.lr"},
                              {"optimizer.warmup", "optimizer.warmup_steps"},
                              {"data.seq_length", "seq_length"},
                              {"Steps", "steps"}})
    EXPECT_THAT(refusal("", {std::string(typed) + "=1"}),
                testing::EndsWith(fmt::format("unknown key {}; the nearest is {}", typed, meant)));
}

TEST_F(RecipeTest, AnswersOtherTrainersSettings) {
  for (auto [typed, answer] : {std::pair{"fsdp", "parallel: {dp: GPUS, zero: 3}"},
                               {"bf16", "precision: bf16"},
                               {"load_in_4bit", "lora.base: nf4"},
                               {"gradient_accumulation_steps", "global_batch_size"},
                               {"optimizer.learning_rate", "optimizer.lr"},
                               {"lora.r", "lora.rank"},
                               {"--tensor-model-parallel-size", "parallel.tp"}})
    EXPECT_THAT(refusal("", {std::string(typed) + "=1"}),
                testing::HasSubstr(fmt::format("In lfc: `{}`", answer)));
}

TEST_F(RecipeTest, EachKeyInAnAnswerExists) {
  const std::regex dotted("`([a-z0-9]+[.][a-z_]+)[`:]");
  for (std::string trainer : {"trl", "megatron"}) {
    std::string table = describeKeys({&trainer, 1});
    std::sregex_iterator match(table.begin(), table.end(), dotted);
    EXPECT_GT(std::distance(match, {}), 10);
    for (; match != std::sregex_iterator(); ++match)
      if (std::string name = match->str(1); name != "metrics.jsonl" && !name.starts_with("lora."))
        EXPECT_NE(findKey(name), nullptr) << name;
  }
}

TEST_F(RecipeTest, RefusalsNameThePlaceTheKeyAndTheValue) {
  for (auto [yaml, message] : {
           std::pair{"\noptimizer:\n  eps: 0",
                     "r.yaml:3: optimizer.eps is 0, but must be a number"},
           {"optimizer: {lr: 1e39}",
            "optimizer.lr is 1e39, but must be auto or a number from 0 to 3.4e38"},
           {"optimizer: {betas: [0.9, 0.999999999]}", "but must be a number from 0 to below 1"},
           {"data: {path: [{path: a, weight: 1e308}, {path: b, weight: 1e308}]}",
            "the sum of its weights must be finite"},
           {"optimizer: {lr: nan}", "optimizer.lr is nan"},
           {"steps: 0", "steps is 0"},
           {"eval: {every: 0}", "eval.every is 0"},
           {"checkpoint: {keep: 0}", "checkpoint.keep is 0"},
           {"optimizer: {lr: fast}", "optimizer.lr is fast, but must be auto or a number from 0"},
           {"optimizer: {lr: }", "optimizer.lr is empty"},
           {"optimizer: {betas: [0.9, 1]}", "optimizer.betas[1] is 1"},
           {"optimizer: {betas: 0.9}", "must be two numbers"},
           {"steps: 2.5", "steps is 2.5, but must be a whole number from 1"},
           {"seq_length: [1]", "seq_length is [1]"},
           {"precision: fp16", "must be auto, f32, bf16 or fp8"},
           {"memory_limit: 70", "memory_limit is 70, but needs a unit, as in 70GiB"},
           {"time_limit: 30", "must be none or a time"},
           {"checkpoint: {every: often}", "must be never or a count of steps, or a time"},
           {"micro_batch_size: 3\nglobal_batch_size: 8", "multiple of micro_batch_size (3)"},
           {"micro_batch_size: 3\nglobal_batch_size: 9\nparallel: {dp: 2}",
            "is 9, but must be a multiple of micro_batch_size (3) x parallel.dp (2), such as 6 or "
            "12"},
           {"global_batch_size: 3\nparallel: {dp: 4}", "parallel.dp (4), such as 4"},
           {"micro_batch_size: 1e4\nparallel: {dp: 1e4}", "at most 16777216"},
           {"parallel: {dp: 0}", "parallel.dp is 0, but must be a whole number from 1"},
           {"parallel: {dp: 1024, tp: 1024, cp: 2}", "2097152 ranks or more, and 1048576 is"},
           {"parallel: {zero: 4}", "from 0 to 3"},
           {"parallel: {tp_slices: 17}", "from 1 to 16"},
           {"parallel: {schedule: zb}", "1f1b, gpipe, interleaved, zero-bubble or dualpipev"},
           {"parallel: {layers: 4}", "must be auto or the count of layers of each stage"},
           {"parallel: {layers: [1, -1]}", "parallel.layers[1] is -1"},
           {"parallel: {cp_window: 0}", "must be none or a whole number"},
           {"moe: {balance_loss: -1}",
            "moe.balance_loss is -1, but must be auto or a number from 0"},
           {"data: book.txt", "must be a map of keys such as data.path"},
           {"data: {path: [{path: a, weight: 1}, b]}",
            "data.path[1] is b, but must be {path: ..., weight: ...}"},
           {"data: {path: [{path: a, weight: 0}]}", "data.path[0].weight is 0"},
           {"data: {validation: 1}", "share between 0 and 1"},
           {"output: ${LFC_TEST_UNSET}/x", "variable LFC_TEST_UNSET is not set"},
           {"from: {optimizer: reset}", "no from.checkpoint"},
           {"steps: 1\nepochs: 1", "both steps and epochs"},
           {"seed: 1\nseed: 2", "r.yaml:2: `seed` is already set on line 1"},
           {"eval.every: 1\neval: {every: 2}", "eval.every is already set"},
           {"seed: 1\n---\nseed: 2", "more follows the first YAML document"},
           {"{seed: 1}, x", "more follows the first YAML document"},
           {"data:\n\tpath: x", "not tabs"},
           {"seed: &a [*a]", "alias"},
           {"just words", "not a recipe"},
       })
    EXPECT_THAT(refusal(yaml), HasSubstr(message)) << yaml;
  EXPECT_THAT(refusal("", {"steps"}), HasSubstr("KEY=VALUE"));
  EXPECT_THAT(refusal("", {"steps=1", "epochs=1"}), HasSubstr("both steps and epochs"));
  EXPECT_THAT(refusal("", {"model_overrides.rope.factor=2"}), HasSubstr("model_overrides.rope as"));
}

TEST_F(RecipeTest, LoraIsAMapThatLayersAddTo) {
  Settings settings = gather("task: dpo\nlora: {rank: 4, init: /a}",
                             {"lora.targets=[q, v]", "data.fields.prompt=q"});
  Settings again("again");
  again.addText(settings.toYaml(), "resolved");
  for (const Recipe &read : {settings.read(), again.read()}) {
    EXPECT_THAT(read.lora,
                testing::Optional(testing::FieldsAre(4, 16, testing::ElementsAre("q", "v"), 0,
                                                     false, 0, 1.25e-6, 1, testing::IsEmpty())));
    EXPECT_EQ(read.run.loraInit, "/a");
    EXPECT_THAT(read.preparation.fields, testing::ContainsRegex("\"prompt\": ?\"q\""));
  }
  EXPECT_TRUE(gather("lora: {}").read().lora);
  EXPECT_FALSE(gather("lora: {rank: 4}", {"lora=none"}).read().lora);
  EXPECT_THAT(refusal("", {"lora.rnk=8"}), HasSubstr("rnk is none of its keys"));
  EXPECT_THAT(refusal("", {"lora.local_lr=1"}), HasSubstr("set lora.local_layers"));
}

TEST_F(RecipeTest, TheLearningRateFollowsTheTask) {
  for (auto [yaml, rate] : {std::pair("task: sft", 1e-5),
                            {"task: reward", 1e-6},
                            {"task: sft\nlora: {}", 1e-4},
                            {"task: dpo\nlora: {}", 1e-5},
                            {"task: pretrain", 3e-4}})
    EXPECT_EQ(gather(yaml).read().run.optimizer.lr, rate) << yaml;
}

TEST_F(RecipeTest, TakesDefaultsHoweverTheyAreSpelled) {
  EXPECT_EQ(refusal("task: pretrain\nparallel: {ep: 1}\nlora: null\noffload: []\nmoe: "
                    "{mtp_loss: 0.0}\ndata: {pack: no}\noptimizer: {name: AdamW, groups: []}",
                    {"parallel={}"}),
            "accepted");
}

TEST_F(RecipeTest, ReadsFp8AndOffload) {
  Recipe read = gather("precision: fp8\nfp8: {scaling: tensor}\noffload: activations").read();
  EXPECT_EQ(read.fp8Scaling, "tensor");
  EXPECT_TRUE(read.offload.activations && !read.offload.optimizer);
  EXPECT_TRUE(gather("offload: [activations, optimizer]").read().offload.optimizer);
  EXPECT_THAT(refusal("", {"fp8.scaling=tensor"}), HasSubstr("set precision=fp8"));
  EXPECT_THAT(refusal("", {"offload=[weights]"}), HasSubstr("optimizer or activations"));
}

TEST_F(RecipeTest, ReadsMuonAndRules) {
  Optimization read =
      gather("optimizer:\n  ns_steps: 7\n  groups:\n"
             "  - {match: a, name: muon, lr_scale: 0.5, slice: {split: in, sizes: [1, 2]}}\n"
             "  - {match: b, weight_decay: 0, color: red, slice: {file: /absent, function: f}}")
          .read()
          .optimization;
  EXPECT_EQ(read.muon.steps, 7);
  ASSERT_EQ(read.rules.size(), 2);
  EXPECT_EQ(read.rules[0].lrScale, 0.5);
  EXPECT_EQ(std::get<SplitSlices>(read.rules[0].slice).sizes, (std::vector<int64_t>{1, 2}));
  EXPECT_EQ(read.rules[1].weightDecay, 0);
  EXPECT_EQ(std::get<WrittenSlices>(read.rules[1].slice).file, "/absent");

  for (const auto &[keys, message] : std::initializer_list<std::pair<std::string, std::string>>{
           {"momentum: 0.9", "nothing takes Muon"},
           {"name: muon, ns_coefficients: deepseekv4", "ns_steps=10"},
           {"name: muon, ns_coefficients: cubic5, ns_steps: 6", "ns_steps=5"},
           {"groups: [{name: frozen}]", "needs `match`"},
           {"groups: [{match: a, lr: 1}]", "lr is none of its keys"},
           {"groups: [{match: a, name: frozen, lr_scale: 1}]", "what is frozen"},
           {"groups: [{match: a, slice: {split: out}}]", "groups[0].slice is"},
           {"groups: [{match: a, slice: {split: out, parts: 0}}]", "slice.parts is 0"}})
    EXPECT_THAT(refusal("optimizer: {" + keys + "}", {}), HasSubstr(message));
}

TEST_F(RecipeTest, AnArtifactTakesOnlyRunTimeKeys) {
  Settings settings = gather("seq_length: 64");
  settings.fixCompileKeys("x.lfc");
  settings.addArguments({"optimizer.lr=1", "model=/m"});
  EXPECT_EQ(settings.read().seqLength, 64);
  for (const char *argument :
       {"seq_length=32", "model_overrides.a=1", "target=cpu", "moe.z_loss=1"})
    EXPECT_THAT([&] { settings.addArguments({argument}); },
                testing::ThrowsMessage<InputError>(HasSubstr("was fixed when x.lfc was compiled")));
}

} // namespace
} // namespace lfc::recipe
