#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/device/host/Command.h"

#include <memory>

namespace lfc::runtime::host {

std::unique_ptr<Command> prepareAttention(const schema::Attention &attention,
                                          const Context &context);
std::unique_ptr<Command> prepareAttentionGrad(const schema::AttentionGrad &gradient,
                                              const Context &context);

} // namespace lfc::runtime::host
