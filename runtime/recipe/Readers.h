// Readers of the keys that take more than a line of the table in Keys.cpp.

#pragma once

#include "runtime/recipe/Recipe.h"

namespace lfc::recipe {

inline constexpr int64_t maxRanks = 1 << 20;

/// Sets `hubName` too, where the value is no folder and has the form of one.
void readModelName(Value &value, std::filesystem::path &folder,
                   std::optional<std::string> &hubName);
PythonFunction readFunction(Value &value);

void readModel(Value &value, Recipe &recipe);
void readLoss(Value &value, Recipe &recipe);
void readTarget(Value &value, Recipe &recipe);
void readFp8Scaling(Value &value, Recipe &recipe);
void readOffload(Value &value, Recipe &recipe);
void readDegree(Value &value, Recipe &recipe, int64_t Parallelism::*degree);
void readLayers(Value &value, Recipe &recipe);
void readDevices(Value &value, Recipe &recipe);
void readGlobalBatchSize(Value &value, Recipe &recipe);
void readDataPath(Value &value, Recipe &recipe);
void readValidation(Value &value, Recipe &recipe);
void readBetas(Value &value, Recipe &recipe);
void readTimeout(Value &value, Recipe &recipe);
void readCheckpointEvery(Value &value, Recipe &recipe);

void readGroups(Value &value, Recipe &recipe);

/// For one of Muon's keys that has just been read: refuses it if it would have no effect, or does
/// not go with those before it.
void checkMuonKey(const Value &value, const Recipe &recipe);

// The keys of fine-tuning. Each is read after `task`, and refused where that gives it no effect.
void readLora(Value &value, Recipe &recipe);
void readLoraInit(Value &value, Recipe &recipe);
void readAddedTokens(Value &value, Recipe &recipe);
void readTrainedTokens(Value &value, Recipe &recipe);
void readDpoMargin(Value &value, Recipe &recipe);
void readLabelSmoothing(Value &value, Recipe &recipe);
void readDpoReference(Value &value, Recipe &recipe);
/// Whether `task` is the recipe's. Under another, it refuses a key of that task that is set.
bool isForTask(const Value &value, const Recipe &recipe, models::Task task, bool isDefault);

void readRewards(Value &value, Recipe &recipe);
int64_t readMaxTokens(Value &value, const Recipe &recipe, models::Task task);
void readTeacher(Value &value, Recipe &recipe);
void readDistilledTokens(Value &value, Recipe &recipe);
void readSamplingBatchSize(Value &value, Recipe &recipe);
void readPack(Value &value, Recipe &recipe);
/// For a key that would make the forward pass of training differ from that of sampling.
void refuseInSampling(const Value &value, const Recipe &recipe, bool isSet);

/// What `optimizer.lr: auto` comes to.
double defaultLearningRateFor(const Recipe &recipe);

} // namespace lfc::recipe
