// Walks over a step of an artifact that has been verified: one of training, or else of decoding.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <algorithm>
#include <vector>

namespace lfc::costs {

inline const schema::Entry *findEntry(const schema::Program &program, std::string_view name) {
  auto found = std::find_if(
      program.entries()->begin(), program.entries()->end(),
      [&](const schema::Entry *entry) { return entry->name()->string_view() == name; });
  return found == program.entries()->end() ? nullptr : *found;
}

inline const schema::Entry &stepEntry(const schema::Program &program) {
  const schema::Entry *training = findEntry(program, "train");
  return training ? *training : *findEntry(program, "decode");
}

inline const auto &stepInvocations(const schema::Program &program) {
  return *stepEntry(program).invocations();
}

/// What is taken to run in the command's place, or null. Nothing is known of a candidate's timing.
inline const schema::Replacement *preferredFor(const schema::Command &command) {
  const schema::Replacement *replacement = command.replacement();
  return replacement && replacement->preferred() ? replacement : nullptr;
}

/// Calls `visit(command, runs)` for the commands of an entry that needs no further rounds, with the
/// number of times that it runs each. Of those that a preferred replacement covers, it visits the
/// first.
void forEachCommand(const schema::Program &program, const schema::Entry &entry, const auto &visit) {
  std::vector<uint64_t> runs(program.tasks()->size());
  for (const schema::Invocation *invocation : *entry.invocations())
    if (invocation->action() == schema::Action::Run)
      ++runs[invocation->index()];
  for (uint32_t task = 0; task < runs.size(); ++task) {
    const auto &commands = *program.tasks()->Get(task)->commands();
    for (uint32_t position = 0; runs[task] > 0 && position < commands.size(); ++position) {
      visit(*commands[position], runs[task]);
      if (const schema::Repeat *repeat = commands[position]->operation_as_Repeat())
        position += repeat->commands();
      else if (const schema::Replacement *replacement = preferredFor(*commands[position]))
        position += replacement->commands() - 1;
    }
  }
}

void forEachStepCommand(const schema::Program &program, const auto &visit) {
  forEachCommand(program, stepEntry(program), visit);
}

inline bool sends(const schema::Artifact &artifact, uint32_t pipelineRank,
                  const schema::Transfer &transfer) {
  return artifact.channels()->Get(transfer.channel())->pipeline_ranks()->Get(0) == pipelineRank;
}

} // namespace lfc::costs
