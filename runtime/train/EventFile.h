// TensorBoard's event files: records with a CRC-32C, each of which holds a protocol buffer.

#pragma once

#include "runtime/support/File.h"

namespace lfc::runtime {

class EventFile {
public:
  /// Cuts what came after `lastStep` off the files that earlier starts left in `folder`.
  EventFile(const fs::path &folder, uint64_t lastStep);

  /// Neither allocates, but the first time that a step has more than a few dozen scalars.
  void add(std::string_view tag, float value);
  /// Writes what has been added as this step's, in one piece.
  void endStep(uint64_t step);

private:
  void writeEvent(uint64_t step, uint8_t field, std::string_view body);

  /// Each start has its own, as TensorBoard never looks again at what it has read.
  OutputFile file;
  std::string summary, part, record; ///< kept for their capacity
};

} // namespace lfc::runtime
