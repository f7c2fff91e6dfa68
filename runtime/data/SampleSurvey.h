#pragma once

#include "runtime/data/Samples.h"

namespace lfc::runtime {

/// Reads a set through, checks it, and gives what is kept of each sample. Throws InputError.
std::vector<Samples::Piece> surveySamples(const TokenFile::Name &name, const SequenceFormat &format,
                                          TooLong tooLong, const std::vector<Samples::Side> &sides,
                                          const TokenFile *mask, Log &log);

} // namespace lfc::runtime
