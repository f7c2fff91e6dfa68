#include "runtime/train/EventFile.h"

#include <fmt/core.h>

#include <chrono>
#include <cstring>

namespace lfc::runtime {
namespace {

constexpr std::string_view eventsPrefix = "events.out.tfevents.", eventsSuffix = ".lfc";

/// The first byte of each field that is written: its number, and how it is encoded.
enum Field : uint8_t {
  WallTime = 1 << 3 | 1,
  EventStep = 2 << 3,
  FileVersion = 3 << 3 | 2,
  EventSummary = 5 << 3 | 2,
  SessionLog = 7 << 3 | 2,
  SummaryValue = 1 << 3 | 2,
  ValueTag = 1 << 3 | 2,
  SimpleValue = 2 << 3 | 5,
  SessionStatus = 1 << 3,
};

uint32_t maskedCrc(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit)
      crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
  }
  return (~crc >> 15 | ~crc << 17) + 0xa282ead8;
}

/// Appends to a message.
struct Encoder {
  Encoder &raw(std::string_view more) {
    bytes += more;
    return *this;
  }
  Encoder &fixed(auto value) { return raw({reinterpret_cast<const char *>(&value), sizeof value}); }
  Encoder &varint(uint64_t value) {
    for (; value > 0x7f; value >>= 7)
      fixed(static_cast<uint8_t>(value | 0x80));
    return fixed(static_cast<uint8_t>(value));
  }
  Encoder &nested(uint8_t field, std::string_view body) {
    return fixed(field).varint(body.size()).raw(body);
  }

  std::string &bytes;
};

Encoder startMessage(std::string &buffer) {
  buffer.clear();
  return {buffer};
}

double secondsSinceEpoch() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// A length and its CRC, and then an event that begins with its time and its step.
constexpr size_t recordHeaderBytes = 12, recordStepOffset = recordHeaderBytes + 10;

/// The length of the whole records up to `lastStep`; 0 if none of them is a step's.
uint64_t eventBytesUpTo(const InputFile &file, uint64_t lastStep) {
  std::array<uint8_t, recordStepOffset + 10> head;
  uint64_t end = 0, kept = 0;
  while (end + head.size() <= file.size()) {
    file.read(end, std::as_writable_bytes(std::span(head)));
    uint64_t length = 0, step = 0;
    std::memcpy(&length, head.data(), sizeof length);
    for (size_t digit = 0; digit < 10; ++digit) {
      step |= uint64_t{head[recordStepOffset + digit] & 0x7fU} << 7 * digit;
      if (head[recordStepOffset + digit] < 0x80)
        break;
    }
    end += recordHeaderBytes + length + sizeof(uint32_t);
    if (length == 0 || length > file.size() || step > lastStep || end > file.size())
      break;
    kept = step > 0 ? end : 0;
  }
  return kept;
}

/// Returns the name for a new file.
fs::path cutEventsAfter(const fs::path &folder, uint64_t lastStep) {
  if (!fs::is_directory(folder))
    createFolder(folder);
  for (const auto &entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename();
    if (!name.starts_with(eventsPrefix) || !name.ends_with(eventsSuffix))
      continue;
    InputFile earlier(entry.path());
    if (uint64_t kept = eventBytesUpTo(earlier, lastStep); kept == 0)
      fs::remove(entry.path());
    else if (kept < earlier.size())
      OutputFile(entry.path()).truncate(kept);
  }
  return folder / fmt::format("{}{:.0f}.{:010}{}", eventsPrefix, secondsSinceEpoch(), lastStep + 1,
                              eventsSuffix);
}

} // namespace

EventFile::EventFile(const fs::path &folder, uint64_t lastStep)
    : file(cutEventsAfter(folder, lastStep)) {
  for (std::string *buffer : {&summary, &part, &record})
    buffer->reserve(2048);
  writeEvent(0, FileVersion, "brain.Event:2");
  // A TensorBoard that is open then forgets what it has from this step on.
  writeEvent(lastStep + 1, SessionLog, std::string{SessionStatus, 1});
}

void EventFile::add(std::string_view tag, float value) {
  Encoder{summary}.nested(
      SummaryValue, startMessage(part).nested(ValueTag, tag).fixed(SimpleValue).fixed(value).bytes);
}

void EventFile::endStep(uint64_t step) {
  writeEvent(step, EventSummary, summary);
  summary.clear();
}

void EventFile::writeEvent(uint64_t step, uint8_t field, std::string_view body) {
  startMessage(part)
      .fixed(WallTime)
      .fixed(secondsSinceEpoch())
      .fixed(EventStep)
      .varint(step)
      .nested(field, body);
  Encoder length = startMessage(record).fixed(uint64_t{part.size()});
  file.write(length.fixed(maskedCrc(record)).raw(part).fixed(maskedCrc(part)).bytes);
}

} // namespace lfc::runtime
