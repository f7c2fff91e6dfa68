// Walks over a step of an artifact that has been verified: one of training, or else of decoding.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <algorithm>
#include <vector>

namespace lfc::costs {

inline const schema::Entry &stepEntry(const schema::Program &program) {
  return **std::find_if(
      program.entries()->begin(), program.entries()->end(), [](const schema::Entry *entry) {
        return entry->name()->string_view() == "train" || entry->name()->string_view() == "decode";
      });
}

inline const auto &stepInvocations(const schema::Program &program) {
  return *stepEntry(program).invocations();
}

/// Calls `visit(task, runs)` for each task, with the number of times that a step runs it.
template <typename Visit>
void forEachStepTask(const schema::Program &program, const Visit &visit) {
  std::vector<uint64_t> runs(program.tasks()->size());
  for (const schema::Invocation *invocation : stepInvocations(program))
    if (invocation->action() == schema::Action::Run)
      ++runs[invocation->index()];
  for (uint32_t task = 0; task < runs.size(); ++task)
    if (runs[task] > 0)
      visit(*program.tasks()->Get(task), runs[task]);
}

/// Calls `visit(command, runs)` for the commands of a step that needs no further rounds.
template <typename Visit>
void forEachStepCommand(const schema::Program &program, const Visit &visit) {
  forEachStepTask(program, [&](const schema::Task &task, uint64_t runs) {
    for (uint32_t position = 0; position < task.commands()->size(); ++position) {
      const schema::Command &command = *task.commands()->Get(position);
      visit(command, runs);
      if (const schema::Repeat *repeat = command.operation_as_Repeat())
        position += repeat->commands();
    }
  });
}

inline bool sends(const schema::Artifact &artifact, uint32_t pipelineRank,
                  const schema::Transfer &transfer) {
  return artifact.channels()->Get(transfer.channel())->pipeline_ranks()->Get(0) == pipelineRank;
}

} // namespace lfc::costs
