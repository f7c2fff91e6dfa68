// Runs one kernel for the tests in Python, and prints what it counted.
//
//     run-ptx FILE KERNEL BLOCKS THREADS SHARED_BYTES early|late ARGUMENT...
//
// An argument is an integer, or a file that is a buffer and is written back.
// `FILE:SWIZZLE_BYTES:SIZES:BOX` is a tensor map of a dense bf16 tensor, with lists such as 64,128
// that start at the innermost dimension.

#include "test/ptx/Interpreter.h"

#include <bit>
#include <fstream>
#include <list>
#include <sstream>

using namespace lfc::ptx;

namespace {

struct Buffer {
  std::string path;
  std::vector<char> bytes;
};

std::vector<char> readFile(const std::string &path) {
  std::ifstream file(path, std::ios::binary);
  if (!file)
    throw Fault("cannot read {}", path);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::vector<std::string> split(const std::string &text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);)
    parts.push_back(part);
  return parts;
}

void addTensorMap(Launch &launch, const void *tensor, const std::vector<std::string> &fields) {
  std::vector<uint64_t> sizes, strides;
  for (const std::string &size : split(fields.at(2), ',')) {
    if (!sizes.empty())
      strides.push_back((strides.empty() ? 2 : strides.back()) * sizes.back());
    sizes.push_back(std::stoull(size));
  }
  std::vector<uint32_t> box;
  for (const std::string &size : split(fields.at(3), ','))
    box.push_back(std::stoul(size));
  launch.addTensorMap(tensor, 2, sizes, strides, box, std::stoul(fields[1]));
}

void run(const std::vector<std::string> &words) {
  Launch launch{.blocks = std::stol(words.at(2)),
                .threads = std::stol(words.at(3)),
                .dynamicSharedBytes = std::stol(words.at(4)),
                .order = words.at(5) == "late" ? Order::Late : Order::Early};
  std::list<Buffer> buffers;
  for (const std::string &word : std::span(words).subspan(6)) {
    if (word.find_first_not_of("-0123456789") == std::string::npos) {
      launch.arguments.push_back(std::bit_cast<void *>(std::stoll(word)));
      continue;
    }
    std::vector<std::string> fields = split(word, ':');
    Buffer &buffer = buffers.emplace_back(Buffer{fields[0], readFile(fields[0])});
    launch.buffers.push_back(std::as_writable_bytes(std::span(buffer.bytes)));
    if (fields.size() > 1)
      addTensorMap(launch, buffer.bytes.data(), fields);
    else
      launch.arguments.push_back(buffer.bytes.data());
  }

  std::vector<char> text = readFile(words[0]);
  Counts counts = Module({text.data(), text.size()}).launch(words[1], launch);
  for (const Buffer &buffer : buffers)
    std::ofstream(buffer.path, std::ios::binary)
        .write(buffer.bytes.data(), std::ssize(buffer.bytes));
  for (const InstructionCount &count : counts.instructions)
    if (count.executed)
      fmt::print("{} {} {} {}\n", count.line, count.opcode, count.executed, count.bankConflicts);
}

} // namespace

int main(int count, char **words) {
  try {
    run({words + 1, words + count});
    return 0;
  } catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
