#pragma once

#include "runtime/train/Train.h"

namespace lfc::runtime {

/// Loads `options.model`, and any `loraInit`, into a program that generates. Then it answers
/// requests on standard input, a line of JSON each, until that ends; docs/generation.md has them.
/// All ranks call it together, and rank 0 reads and writes.
void serve(const ArtifactFile &artifact, const RunOptions &options, const Environment &environment);

} // namespace lfc::runtime
