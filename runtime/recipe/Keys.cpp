#include "runtime/recipe/Keys.h"

#include "runtime/recipe/Equivalents.h"
#include "runtime/recipe/Readers.h"
#include "runtime/support/Error.h"

#include <fmt/core.h>

#include <algorithm>

namespace lfc::recipe {
namespace {

using models::Task;
using runtime::DecayShape;
using runtime::Init;
using runtime::Schedule;
using runtime::TooLong;

constexpr int64_t maxChunks = 1 << 10;
constexpr int64_t maxSlices = 16;

/// A step reads the optimizer's scalars as f32, in which Adam's eps must not vanish.
constexpr Range scalars{[](double x) { return x >= 0 && x <= 3.4e38; },
                        "a number from 0 to 3.4e38"};
constexpr Range epsilons{[](double x) { return x >= 1e-37 && x <= 3.4e38; },
                         "a number above 0 (1e-37 to 3.4e38)"};

constexpr Range temperatures{[](double x) { return x >= 1e-3 && x <= 1e3; },
                             "a number from 0.001 to 1000"};
constexpr Range shares{[](double x) { return x >= 0 && x <= 1; }, "a number from 0 to 1"};
constexpr Range reserves{[](double x) { return x >= 1; }, "a multiple of an even load, from 1 up"};

// The rest of a row of the table: `v` is the value, and `r` the recipe.
#define READ(statement) [](Value &v, Recipe &r) { statement; }
#define READ_MUON(field, value) READ(r.optimization.muon.field = (value); checkMuonKey(v, r))
#define READ_DPO(field, value)                                                                     \
  READ_OF_TASK(Task::Dpo, objective.preference.field, value, models::Preference().field)
// A key that only one task has. Under any other it must keep its `usual` value.
#define READ_OF_TASK(task, field, value, usual)                                                    \
  READ(auto own = (value); if (isForTask(v, r, task, own == (usual))) r.field = own)
#define READ_GRPO(...) READ_OF_TASK(Task::Grpo, __VA_ARGS__)
#define READ_DISTILL(...) READ_OF_TASK(Task::Distill, __VA_ARGS__)
// An optional that stays empty for `word`.
#define UNLESS(word, value) (v.is(word) ? std::nullopt : std::optional(value))

std::vector<Key> makeKeys() {
  using enum Phase;
  // clang-format off
  return {
    {"model", Run, "",
        "A Hugging Face folder or, if there is no such folder, a hub name. A run's folder stands "
        "for its newest checkpoint. Another folder with the same config compiles nothing.",
        readModel},
    {"model_overrides", Compile, "{}",
        "Replaces top-level keys of `config.json`: `model_overrides.attn_pdrop=0.0`. Those "
        "of `text_config` and `vision_config` are replaced one by one. A new key "
        "that means nothing to the model is refused, and so is one that another key takes "
        "precedence over, as `rope_parameters` does over `rope_theta`.",
        READ(r.run.modelOverrides = v.jsonObject())},
    {"frontend", Compile, "auto",
        "`native` builds the model from `config.json`, for the families that lfc has. `torch` "
        "[imports it from PyTorch](importing.md). `auto` imports what is not native, and a "
        "folder's own Python where that is trusted.",
        READ(r.frontend = v.oneOf({"auto", "native", "torch"}))},
    {"trust_remote_code", Compile, "false",
        "`true` lets the importer run the Python that the config's `auto_map` names.",
        READ(r.trustsCode = v.boolean())},
    {"graph", Compile, "none",
        "An `.mlir` file, as `lfc compile --emit=model` writes it, in the place of the model that "
        "`config.json` describes. `model_overrides` then changes only the config that is saved.",
        READ(r.graph = UNLESS("none", v.path("an MLIR file")))},
    {"init", Run, "pretrained",
        "Or `random`. Missing weights are an error, never a fresh start.",
        READ(r.run.init = v.choice<Init>(
            {{"pretrained", Init::Pretrained}, {"random", Init::Random}}))},
    {"from.checkpoint", Run, "none",
        "Starts a new phase, at step 0, from a checkpoint or a run's folder. `from: PATH` is "
        "short for it.",
        READ(r.run.from = UNLESS("none", runtime::PhaseOptions{
        v.path("a checkpoint or a run's folder")}))},
    {"from.optimizer", Run, "keep",
        "Or `reset`.",
        READ(bool keep = v.oneOf({"keep", "reset"}) == "keep";
        if (r.run.from) r.run.from->keepOptimizer = keep)},
    {"from.data", Run, "restart",
        "Or `continue`, from the checkpoint's place in the same data.",
        READ(bool goOn = v.oneOf({"continue", "restart"}) == "continue";
        if (r.run.from) r.run.from->continueData = goOn)},
    {"task", Compile, "pretrain",
        "Or `sft`, `dpo`, `reward`, [`grpo`](grpo.md) or [`distill`](distillation.md).",
        READ(r.objective.task = v.choice<Task>({{"pretrain", Task::Pretrain}, {"sft", Task::Sft},
                                               {"dpo", Task::Dpo}, {"reward", Task::Reward},
                                               {"grpo", Task::Grpo}, {"distill", Task::Distill}}))},
    {"loss", Compile, "none",
        "`FILE.py:NAME`, [a function in PyTorch](importing.md#a-loss-of-your-own) in the place of "
        "cross-entropy, for `pretrain` and `sft`.",
        readLoss},
    {"target", Compile, "auto",
        "The GPU that is present, else `cpu`. Or a name such as `cpu`, `cpu:x86-64-v3`, "
        "`cuda:sm_90`, `cuda:h200` or `rocm:gfx942`, which `lfc targets` lists; or a "
        "[description's `.yaml` file](porting.md). `emulated:` before a GPU runs its kernels on "
        "the CPU.",
        readTarget},
    {"precision", Compile, "auto",
        "`bf16` where the target has bf16 tensor cores, else `f32`. Or [`fp8`](fp8.md). Master "
        "weights and optimizer state are f32, unless `optimizer.state` is `8bit`.",
        READ(r.precision = v.oneOf({"auto", "f32", "bf16", "fp8"}))},
    {"fp8.scaling", Compile, "block",
        "With `precision: fp8`: a scale for each `block`, or for each `tensor`.",
        readFp8Scaling},
    {"kernels", Compile, "auto",
        "Who runs what both lfc's tensor-core kernels and the GPU's libraries can: `own`, "
        "`library`, or with `auto` [the better for each kind of work](tensor-cores.md#what-runs-where).",
        READ(r.kernels = v.oneOf({"auto", "own", "library"}))},
    {"deterministic", Compile, "false",
        "`true` makes GPU reruns bit-identical, as CPU reruns always are, [at a "
        "cost](performance.md#determinism).",
        READ(r.deterministic = v.boolean())},

    {"parallel.dp", Compile, "1",
        "Data-parallel replicas, each with sequences of its own.",
        READ(readDegree(v, r, &Parallelism::dp))},
    {"parallel.zero", Compile, "1",
        "What replicas shard: `0` nothing, `1` the optimizer's state, `2` gradients too, `3` "
        "weights too, as FSDP does.",
        READ(r.parallel.zero = v.integer(0, 3))},
    {"parallel.tp", Compile, "1",
        "Tensor parallelism: the ranks that share each weight matrix.",
        READ(readDegree(v, r, &Parallelism::tp))},
    {"parallel.sequence", Compile, "true",
        "Sequence parallelism: with `tp`, norms and the residual stream are sharded by token.",
        READ(r.parallel.sequence = v.boolean())},
    {"parallel.tp_y", Compile, "1",
        "2-D tensor parallelism, on (`tp` / `tp_y`) × `tp_y` ranks.",
        READ(r.parallel.tpY = v.integer(1, maxRanks))},
    {"parallel.tp_slices", Compile, "1",
        "Cuts a tensor-parallel matmul into up to 16 slices, which overlap its collective.",
        READ(r.parallel.tpSlices = v.integer(1, maxSlices))},
    {"parallel.pp", Compile, "1",
        "Pipeline-parallel ranks.",
        READ(readDegree(v, r, &Parallelism::pp))},
    {"parallel.schedule", Compile, "1f1b",
        "Or `gpipe`, `interleaved`, `zero-bubble` or `dualpipev`.",
        READ(r.parallel.schedule = v.oneOf(
            {"1f1b", "gpipe", "interleaved", "zero-bubble", "dualpipev"}))},
    {"parallel.chunks", Compile, "1",
        "With `interleaved`, the stages that a rank holds.",
        READ(r.parallel.chunks = v.integer(1, maxChunks))},
    {"parallel.layers", Compile, "auto",
        "`auto` balances the stages by cost. Or each stage's count of layers, zeros allowed: `[3,"
        " 4, 4, 0]`.",
        readLayers},
    {"parallel.cp", Compile, "1",
        "Context parallelism: the ranks that share each sequence.",
        READ(readDegree(v, r, &Parallelism::cp))},
    {"parallel.cp_mode", Compile, "ring",
        "Or `ulysses`.",
        READ(r.parallel.cpMode = v.oneOf({"ring", "ulysses"}))},
    {"parallel.cp_window", Compile, "none",
        "The size of the inner ring, for a double ring.",
        READ(r.parallel.cpWindow = v.is("none") ? 0 : v.integer(1, maxRanks))},
    {"parallel.ep", Compile, "1",
        "Ranks, out of `dp` × `cp` × `tp`, that [share the experts](experts.md#layouts).",
        READ(r.parallel.ep = v.integer(1, maxRanks))},
    {"parallel.ep_reserve", Compile, "auto",
        "The routed tokens that each of those makes room for: `all` that it could get, or a multiple of an"
        " even load, from 1 up. More take further rounds.",
        READ(r.parallel.epReserve = UNLESS("auto", v.is("all") ? 0 : v.number(reserves)))},

    {"devices", Compile, "auto",
        "How many `parallel: auto` [chooses a layout](planning.md#parallel-auto) for. `auto` "
        "counts the launcher's ranks or this machine's GPUs.",
        readDevices},
    {"cluster", Compile, "none",
        "The [rates and links](planning.md#describing-a-cluster) that it goes by.",
        READ(r.cluster = UNLESS("none", v.path("a YAML file, or the folder of a profile")))},

    {"seq_length", Compile, "1024",
        "Tokens in a sequence.",
        READ(r.seqLength = v.integer(1, maxSize))},
    {"grpo.rewards", Run, "[]",
        "[Functions and reward models](grpo.md#rewards), whose weighted sum is the reward: "
        "`[rewards.py:correct, {function: rewards.py:brief, weight: 0.5}, {model: FOLDER}]`.",
        readRewards},
    {"grpo.generations", Compile, "8",
        "The completions of a prompt. `global_batch_size` counts completions.",
        READ_GRPO(objective.rollouts.generations, v.integer(2, maxSize), 8)},
    {"grpo.max_tokens", Compile, "512",
        "The most tokens of a completion. `seq_length` must hold a prompt beside them.",
        READ_GRPO(objective.rollouts.maxTokens, readMaxTokens(v, r, Task::Grpo), 512)},
    {"grpo.temperature", Run, "1.0",
        "Divides the logits, in sampling and in the loss.",
        READ_GRPO(run.temperature, v.number(temperatures), 1)},
    {"grpo.loss", Compile, "dapo",
        "Or [`grpo`, `dr_grpo` or `cispo`](grpo.md#the-loss).",
        READ_GRPO(objective.policy.loss, v.oneOf({"dapo", "grpo", "dr_grpo", "cispo"}), "dapo")},
    {"grpo.importance", Compile, "token",
        "`sequence` gives a completion one importance ratio, as GSPO does with `loss: grpo`.",
        READ_GRPO(objective.policy.weighsSequences, v.oneOf({"token", "sequence"}) != "token", false)},
    {"grpo.iterations", Compile, "1",
        "Steps on one batch of completions.",
        READ_GRPO(objective.rollouts.iterations, v.integer(1, 1 << 10), 1)},
    {"grpo.epsilon", Run, "0.2",
        "A ratio is clipped below 1 − this.",
        READ_GRPO(run.policy.epsilon, v.number(positive), 0.2)},
    {"grpo.epsilon_high", Run, "auto",
        "And above 1 + this. `auto` is `epsilon`. Under `cispo` it is the ratio's cap, and `auto` is 5.",
        READ(if (r.objective.policy.loss == "cispo") r.run.policy.epsilonHigh = 5;
             if (!v.is("auto") && isForTask(v, r, Task::Grpo, /*isDefault=*/false))
               r.run.policy.epsilonHigh = v.number(positive))},
    {"grpo.beta", Compile, "0",
        "The weight of the KL term, against the model before step 1.",
        READ_GRPO(objective.policy.beta, v.number(notNegative), 0)},
    {"distill.teacher", Run, "none",
        "A model with the same vocabulary, named as `model` is. Another folder with the same config "
        "compiles nothing.",
        readTeacher},
    {"distill.beta", Compile, "0",
        "Of the [generalised Jensen-Shannon divergence](distillation.md): 0 is KL(teacher ‖ student), "
        "and 1 the reverse.",
        READ_DISTILL(objective.distillation.beta, v.number(shares), 0)},
    {"distill.temperature", Run, "1.0",
        "Divides both models' logits, and the student's in sampling.",
        READ_DISTILL(run.temperature, v.number(temperatures), 1)},
    {"distill.on_policy", Compile, "false",
        "`true` has the student write the completions, for data that is prompts.",
        READ_DISTILL(objective.distillation.onPolicy, v.boolean(), false)},
    {"distill.max_tokens", Compile, "auto",
        "The most tokens of such a completion. `auto` is 512, or half of `seq_length` if that is less.",
        readDistilledTokens},
    {"sampling_batch_size", Compile, "auto",
        "The completions that a replica samples at a time, in `grpo` and on-policy `distill`. `auto` is "
        "all that fit, up to 256 on a GPU and 64 on a CPU.",
        readSamplingBatchSize},
    {"micro_batch_size", Compile, "auto",
        "Sequences per data-parallel rank in a micro-batch, up to 2²⁶ tokens. It changes speed and memory, "
        "but not the result beyond rounding. `auto` is the "
        "[smallest that runs at full speed](performance.md#micro-batches), and counts as 1 below.",
        READ(r.choosesMicroBatch = v.is("auto");
             r.microBatchSize = r.choosesMicroBatch ? 1 : v.integer(1, maxSize))},
    {"global_batch_size", Compile, "auto",
        "Sequences in a step: a multiple of `micro_batch_size` × `parallel.dp`, up to 2¹⁸ times it, "
        "which gradient accumulation makes up. `auto` is the first that reaches 8.",
        readGlobalBatchSize},
    {"epochs", Run, "1",
        "Passes over the data; may be a fraction.",
        READ(r.run.epochs = v.number(positive))},
    {"steps", Run, "",
        "Instead of `epochs`. Either one on the command line replaces the other in the file.",
        READ(r.run.steps = v.integer(1))},
    {"time_limit", Run, "none",
        "No step starts that would end later than this after the command began. The save comes on"
        " top, and the exit status is 75.",
        READ(r.run.timeLimitSeconds = UNLESS("none", v.seconds()))},
    {"timeout", Run, "10m",
        "A job that [stands still](clusters.md#when-a-rank-fails) for this long is ended, and so is one "
        "whose reward function takes longer. `none` "
        "waits for ever.",
        readTimeout},
    {"restarts", Run, "0",
        "How often a job on one machine is [started again](clusters.md#when-a-rank-fails) after a"
        " rank dies or hangs.",
        READ(r.run.restarts = v.integer(0))},
    {"seed", Run, "0",
        "Seeds every random stream.",
        READ(r.run.seed = v.seed())},
    {"seeds.init", Run, "",
        "The seed of initial weights, if not `seed`.",
        READ(r.run.seeds.init = UNLESS("auto", v.seed()))},
    {"seeds.data", Run, "",
        "That of shuffling and blending.",
        READ(r.run.seeds.data = UNLESS("auto", v.seed()))},
    {"seeds.sampling", Run, "",
        "That of completions.",
        READ(r.run.seeds.sampling = UNLESS("auto", v.seed()))},
    {"seeds.attention_dropout", Run, "",
        "That of attention's dropout.",
        READ(r.run.seeds.attentionDropout = UNLESS("auto", v.seed()))},
    {"seeds.hidden_dropout", Run, "",
        "That of all other dropout.",
        READ(r.run.seeds.hiddenDropout = UNLESS("auto", v.seed()))},

    {"data.path", Run, "",
        "A Megatron `.bin`/`.idx` prefix; `random`; for `lfc train` also a [file, folder or "
        "glob](commands.md#lfc-prepare) of text or records; or a blend of these, `[{path: web, "
        "weight: 3}, {path: code, weight: 1}]`; or a plain list, which is blended by size.",
        readDataPath},
    {"data.shuffle", Run, "true",
        "The order depends on the seed alone.",
        READ(r.run.data.shuffle = v.boolean())},
    {"data.validation", Run, "none",
        "A path, or a share of the data to hold out: `0.01` or `1%`.",
        readValidation},
    {"data.pack", Compile, "false",
        "[Several samples or pairs to a sequence](fine-tuning.md#packing); in pretraining, documents do not see"
        " each other.",
        readPack},
    {"data.patch_budget", Compile, "auto",
        "The patches of [images](images.md#the-patch-budget) that a sequence has room for. `max` is as"
        " many as its tokens can stand for, and 0 leaves the vision tower out. `auto` goes by the data.",
        READ(r.objective.patchBudget = UNLESS("auto", UNLESS("max", v.integer(0, 1 << 22)).value_or(models::Objective::mostPatches)))},
    {"data.too_long", Run, "error",
        "Or `drop` or `cut`, for a sample or pair that does not fit `seq_length`.",
        READ(r.run.data.tooLong = v.choice<TooLong>(
            {{"error", TooLong::Error}, {"drop", TooLong::Drop}, {"cut", TooLong::Cut}}))},
    {"data.bad_rows", Run, "error",
        "Or `skip`, for a [broken record](preparing.md#broken-records).",
        READ(r.preparation.badRows = v.oneOf({"error", "skip"}))},
    {"data.fields", Run, "{}",
        "[The file's names](preparing.md#other-names) for lfc's fields.",
        READ(r.preparation.fields = v.jsonObject())},
    {"data.template", Run, "auto",
        "The model's own, or a Jinja file with the [chat template](preparing.md#chat-templates).",
        READ(r.run.data.chatTemplate = UNLESS("auto", v.path("a Jinja file")))},
    {"data.template_arguments", Run, "{}",
        "Variables for the template, such as `{enable_thinking: false}`.",
        READ(r.preparation.templateArguments = v.jsonObject())},
    {"eval.every", Run, "100",
        "Steps between validations. The last step has one too.",
        READ(r.run.eval.every = v.integer(1))},
    {"eval.batches", Run, "20",
        "The most global batches that a validation takes.",
        READ(r.run.eval.batches = v.integer(1))},

    {"optimizer.name", Compile, "adamw",
        "Or `muon`, which leaves embeddings, output heads, routers and vectors to AdamW.",
        READ(r.optimization.name = v.oneOf({"adamw", "muon"}))},
    {"optimizer.state", Compile, "f32",
        "Or [`8bit`](optimizers.md#8-bit-state): in bf16, a parameter's weight, gradient and state "
        "then take 8 bytes, not 18. A run may resume with either.",
        READ(r.optimization.packsState = v.oneOf({"f32", "8bit"}) == "8bit")},
    {"optimizer.lr", Run, "auto",
        "The peak learning rate. `auto` is 3e-4, or [less in fine-tuning](fine-tuning.md); and "
        "ten times that with `lora`.",
        READ(r.run.optimizer.lr = UNLESS("auto", v.number(scalars)))},
    {"optimizer.betas", Run, "[0.9, 0.95]",
        "Each from 0 to below 1.",
        readBetas},
    {"optimizer.eps", Run, "1.0e-8",
        "Above 0.",
        READ(r.run.optimizer.eps = v.number(epsilons))},
    {"optimizer.weight_decay", Run, "0.1",
        "Decoupled, on parameters of two or more dimensions.",
        READ(r.run.optimizer.weightDecay = v.number(scalars))},
    {"optimizer.clip_grad_norm", Run, "1.0",
        "Gradients are scaled by min(1, clip / (norm + 1e-6)). `none` or 0 turns it off.",
        READ(r.run.optimizer.clipGradNorm = UNLESS("none", v.number(notNegative)))},
    {"optimizer.schedule", Run, "cosine",
        "`constant`, `linear`, or `wsd`: constant, then a decay over the last `decay_steps`.",
        READ(r.run.optimizer.schedule = v.choice<Schedule>(
            {{"cosine", Schedule::Cosine}, {"constant", Schedule::Constant},
             {"linear", Schedule::Linear}, {"wsd", Schedule::Wsd}}))},
    {"optimizer.warmup_steps", Run, "0",
        "Step n of the warm-up has `lr` × n / `warmup_steps`.",
        READ(r.run.optimizer.warmupSteps = v.integer(0))},
    {"optimizer.min_lr", Run, "auto",
        "Where a decay ends. `auto` is `lr` / 10.",
        READ(r.run.optimizer.minLr = UNLESS("auto", v.number(scalars)))},
    {"optimizer.schedule_steps", Run, "auto",
        "`auto` is the run's length. Set it to keep a schedule while `steps` changes.",
        READ(r.run.optimizer.scheduleSteps = UNLESS("auto", v.integer(1)))},
    {"optimizer.decay_steps", Run, "auto",
        "For `wsd`. `auto` is a tenth of `schedule_steps`.",
        READ(r.run.optimizer.decaySteps = UNLESS("auto", v.integer(0)))},
    {"optimizer.decay_shape", Run, "linear",
        "For `wsd`. Or `cosine`, or `1-sqrt`.",
        READ(r.run.optimizer.decayShape = v.choice<DecayShape>(
            {{"linear", DecayShape::Linear}, {"cosine", DecayShape::Cosine},
             {"1-sqrt", DecayShape::OneMinusSqrt}}))},
    {"optimizer.groups", Compile, "[]",
        "[Rules](optimizers.md#rules) for some parameters: `[{match: \"*.bias\", name: frozen}]`.",
        readGroups},
    {"optimizer.momentum", Compile, "0.95",
        "Muon's. This and the following keys are refused where nothing takes Muon.",
        READ_MUON(momentum, v.number(belowOne))},
    {"optimizer.nesterov", Compile, "true",
        "Whether Muon's momentum is Nesterov's.",
        READ_MUON(nesterov, v.boolean())},
    {"optimizer.ns_steps", Compile, "5",
        "Newton-Schulz steps, up to 99.",
        READ_MUON(steps, v.integer(1, 99))},
    {"optimizer.ns_coefficients", Compile, "simple",
        "Or `quintic`, `polar_express`, `aol`, `deepseekv4`, `cans` or `cubic5`.",
        READ_MUON(coefficients, v.oneOf(
            {"simple", "quintic", "polar_express", "aol", "deepseekv4", "cans", "cubic5"}))},
    {"optimizer.ns_matmul_dtype", Compile, "auto",
        "`bf16` where the target has bf16 tensor cores, else `f32`.",
        READ_MUON(matmulType, v.oneOf({"auto", "f32", "bf16"}))},
    {"optimizer.scale", Compile, "match_rms_adamw",
        "Or `spectral`, `original` or `unit_rms_norm`.",
        READ_MUON(scale, v.oneOf(
            {"match_rms_adamw", "original", "spectral", "unit_rms_norm"}))},

    {"moe.balance_loss", Compile, "auto",
        "The coefficient of the auxiliary load-balancing loss. `auto` is the config's, else 0.",
        READ(r.balancing.balanceLoss = UNLESS("auto", v.number(notNegative)))},
    {"moe.z_loss", Compile, "0",
        "The coefficient of the router z-loss. `auto` is 0.",
        READ(r.balancing.zLoss = v.is("auto") ? 0 : v.number(notNegative))},
    {"moe.bias_update_rate", Compile, "auto",
        "How far a step moves each correction bias, going by the global batch's loads. `auto` is "
        "0.001 in pretraining a family that has such biases, else 0.",
        READ(r.balancing.biasUpdateRate = UNLESS("auto", v.number(notNegative)))},
    {"moe.orthogonality_loss", Compile, "0",
        "The coefficient of the auxiliary loss that keeps a router's vectors apart.",
        READ(r.balancing.orthogonalityLoss = v.number(notNegative))},
    {"moe.capacity_factor", Compile, "none",
        "An expert keeps at most this multiple of an even share of a sequence's tokens, the earliest "
        "ones. `none` drops nothing.",
        READ(r.balancing.capacityFactor = v.is("none") ? 0 : v.number(positive);
             refuseInSampling(v, r, r.balancing.capacityFactor != 0))},
    {"moe.mtp_loss", Compile, "0",
        "The coefficient of the loss in predicting the token after the next. 0 leaves that layer "
        "untrained.",
        READ(r.balancing.mtpLoss = v.number(notNegative))},
    {"lora", Compile, "none",
        "Or `{rank: 8, alpha: 16, targets: all-linear, dropout: 0, base: none}`, to [train an "
        "adapter](fine-tuning.md#lora). Setting any key under it turns it on.",
        readLora},
    {"lora.init", Run, "none",
        "An adapter to start from.",
        readLoraInit},
    {"tokens.add", Compile, "[]",
        "Reserved for new special tokens. Any other value is refused.",
        readAddedTokens},
    {"tokens.train", Compile, "auto",
        "Or `none`, or a list of tokens or ids, whose [embeddings train](fine-tuning.md#trained-tokens) "
        "even under `lora`. `auto` takes the stop tokens that the base never learnt.",
        readTrainedTokens},
    {"dpo.beta", Compile, "0.1",
        "β of the [preference loss](fine-tuning.md#dpo-and-simpo). SimPO's authors use 2 or more.",
        READ_DPO(beta, v.number(positive))},
    {"dpo.loss", Compile, "sigmoid",
        "Or `hinge`, `ipo` or `simpo`.",
        READ_DPO(loss, v.oneOf({"sigmoid", "hinge", "ipo", "simpo"}))},
    {"dpo.label_smoothing", Compile, "0",
        "ε of the `sigmoid` loss.",
        readLabelSmoothing},
    {"dpo.sft_loss", Compile, "0",
        "Adds this times the chosen reply's mean cross-entropy. `loss` includes it.",
        READ_DPO(sftLoss, v.number(notNegative))},
    {"dpo.margin", Compile, "auto",
        "SimPO's γ / β; `auto` is 0.5.",
        readDpoMargin},
    {"dpo.dropout", Compile, "false",
        "`true` keeps the config's dropout and routers' jitter, which put noise in every margin.",
        READ_DPO(dropout, v.boolean())},
    {"dpo.reference", Run, "start",
        "The model before step 1, with its adapter; or a folder with the same config.",
        readDpoReference},

    {"recompute", Compile, "auto",
        "Activation checkpointing: `none`, `selective` or `full`. `auto` is [the least that fits](memory.md#recompute) "
        "`memory_limit`, layer by layer.",
        READ(r.recompute = v.oneOf({"auto", "none", "selective", "full"}))},
    {"offload", Compile, "[]",
        "What to [keep in host memory](memory.md#offload): `optimizer`, `activations`, or both.",
        readOffload},
    {"memory_limit", Compile, "auto",
        "For each rank: a size with its unit, or `none`. `auto` is the GPU's usable memory; for "
        "a CPU, the compiling machine's memory or its control group's limit, which `lfc train` "
        "divides among the ranks. Set it if they are on several hosts.",
        READ(r.memoryLimit.automatic = v.is("auto");
        if (!r.memoryLimit.automatic) r.memoryLimit.bytes = UNLESS("none", v.bytes()))},
    {"output", Run, "",
        "The run's folder. The default is `runs/` and the recipe's name, in the working "
        "directory.",
        READ(r.run.output = v.path("a folder"))},
    {"checkpoint.every", Run, "30m",
        "Steps or a time. The end is saved too, unless this is `never`.",
        readCheckpointEvery},
    {"checkpoint.keep", Run, "2",
        "How many of the newest checkpoints stay.",
        READ(r.run.checkpoint.keep = v.integer(1))},
    {"checkpoint.keep_every", Run, "none",
        "Checkpoints at multiples of this step stay as well.",
        READ(r.run.checkpoint.keepEvery = UNLESS("none", v.integer(1)))},
    {"checkpoint.background", Run, "true",
        "Whether checkpoints are [written beside training](checkpoints.md#saving), from a copy of"
        " the state in host memory.",
        READ(r.run.checkpoint.inBackground = v.boolean())},
  };
  // clang-format on
}

#undef READ
#undef READ_DPO
#undef READ_DISTILL
#undef READ_GRPO
#undef READ_OF_TASK
#undef READ_MUON
#undef UNLESS

} // namespace

std::span<const Key> allKeys() {
  static const std::vector<Key> keys = makeKeys();
  return keys;
}

const Key *findKey(std::string_view name) {
  auto found = std::ranges::find(allKeys(), name, &Key::name);
  return found == allKeys().end() ? nullptr : &*found;
}

bool isSection(std::string_view name) {
  std::string prefix = std::string(name) + '.';
  return std::ranges::any_of(allKeys(),
                             [&](const Key &key) { return key.name.starts_with(prefix); });
}

std::string describeKeys(std::span<const std::string> names) {
  if (auto table = names.size() == 1 ? describeEquivalents(names.front()) : std::nullopt)
    return *table;
  for (const std::string &name : names)
    if (!findKey(name) && !isSection(name))
      throw InputError("{}", explainUnknownKey(name));
  std::string table = "| Key | Default | Meaning |\n|---|---|---|\n";
  for (const Key &key : allKeys())
    if (names.empty() || std::ranges::any_of(names, [&](const std::string &name) {
          return key.name == name || key.name.starts_with(name + '.');
        }))
      table += fmt::format("| {}`{}` | {} | {} |\n", key.phase == Phase::Run ? "▸ " : "", key.name,
                           key.defaultValue.empty() ? "" : fmt::format("`{}`", key.defaultValue),
                           key.meaning);
  return table;
}

} // namespace lfc::recipe
