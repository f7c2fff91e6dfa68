#include "runtime/data/TokenFile.h"

#include "runtime/support/Hash.h"

#include <algorithm>
#include <cstring>

namespace lfc::runtime {

struct TokenFile::TokenType {
  uint8_t code; ///< in the .idx header
  uint64_t bytes;
  int64_t (*load)(const std::byte *);
  /// Returns whether all tokens are below `vocabulary` and none is negative, unless that is taken.
  bool (*convert)(const std::byte *, std::span<int32_t>, uint64_t vocabulary, bool takesNegative);
};

namespace {

constexpr std::string_view magic{"MMIDIDX\0\0", 9};
constexpr uint64_t headerBytes = 34;
constexpr uint64_t pieceElements = 1 << 18;
constexpr uint64_t slowScanBytes = uint64_t{1} << 30;

template <typename Stored>
int64_t load(const std::byte *address) {
  Stored value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename Stored>
bool convert(const std::byte *stored, std::span<int32_t> tokens, uint64_t vocabulary,
             bool takesNegative) {
  uint32_t outside = 0;
  for (size_t index = 0; index < tokens.size(); ++index) {
    int64_t token = load<Stored>(stored + index * sizeof(Stored));
    bool isIgnored = takesNegative && token < 0;
    outside |= !isIgnored && static_cast<uint64_t>(token) >= vocabulary;
    tokens[index] = isIgnored ? -1 : static_cast<int32_t>(token);
  }
  return outside == 0;
}

template <typename Stored>
constexpr TokenFile::TokenType typeOf(uint8_t code) {
  return {code, sizeof(Stored), load<Stored>, convert<Stored>};
}

// Codes 6 and 7 are floating-point types.
constexpr std::array tokenTypes = {typeOf<uint8_t>(1), typeOf<int8_t>(2),  typeOf<int16_t>(3),
                                   typeOf<int32_t>(4), typeOf<int64_t>(5), typeOf<uint16_t>(8)};

/// MindSpeed's instruction and pair files are named PREFIX_packed_KEY_document.
bool isFineTuningData(const std::string &prefix) {
  constexpr std::array keys = {"input_ids",        "labels",        "attention_mask",
                               "chosen_input_ids", "chosen_labels", "rejected_input_ids",
                               "rejected_labels",  "images"};
  return std::ranges::any_of(keys, [&](const char *key) {
    std::string ending = fmt::format("_packed_{}_document", key);
    return prefix.ends_with(ending) ||
           (!isFile(prefix + ".idx") && isFile(prefix + ending + ".idx"));
  });
}

void checkPresence(const std::string &key, const std::string &prefix, bool isText) {
  if (isText && isFineTuningData(prefix))
    throw InputError("{}: {} holds instruction or pair samples, but the task is pretrain, which "
                     "needs plain tokens; set task, or make those with `lfc prepare`",
                     key, prefix);
  for (const char *extension : {".idx", ".bin"}) {
    if (isFile(prefix + extension))
      continue;
    std::string advice = isFile(prefix + "_text_document.idx")
                             ? fmt::format("did you mean {}_text_document?", prefix)
                             : "name the prefix of a .bin/.idx pair, which `lfc prepare` makes";
    throw InputError("{}: there is no file {}{}; {}", key, prefix, extension, advice);
  }
}

} // namespace

TokenFile::TokenFile(const Name &name, uint64_t vocabulary)
    : key(name.key), prefix(name.prefix),
      vocabulary(name.content == Content::Mask || name.content == Content::Bytes ? INT32_MAX
                                                                                 : vocabulary),
      takesNegative(name.content == Content::Labels) {
  if ((prefix.ends_with(".bin") || prefix.ends_with(".idx")) && !isFile(prefix + ".idx"))
    prefix.resize(prefix.rfind('.'));
  checkPresence(key, prefix, name.content == Content::Text);
  binBytes = mapping.emplace(prefix + ".bin").size();
  indexMapping.emplace(prefix + ".idx");
  readHeader();
  tokenCount = binBytes / type->bytes;
}

std::vector<std::shared_ptr<const TokenFile>>
TokenFile::open(std::span<const Name> names, uint64_t vocabulary, Job &job, Log &log) {
  std::vector<std::shared_ptr<TokenFile>> files;
  together(job, [&] {
    for (const Name &name : names)
      files.emplace_back(new TokenFile(name, vocabulary));
  });

  struct Finding {
    uint64_t tokenCount = 0;
    uint64_t hash = 0, indexHash = 0;
  };
  size_t ranks = job.size(), rank = job.rank();
  for (size_t first = 0; first < files.size(); first += ranks) {
    auto round = std::span(files).subspan(first, std::min(ranks, files.size() - first));
    for (const auto &file : round)
      if (file->binBytes > slowScanBytes)
        log.note("checking the {:.1f} GB of {}.bin", static_cast<double>(file->binBytes) / 1e9,
                 file->prefix);
    Finding own;
    together(job, [&] {
      if (rank >= round.size())
        return;
      round[rank]->checkIndex();
      own = {round[rank]->tokenCount, round[rank]->scan(), round[rank]->hashIndex()};
    });
    std::vector<Finding> findings = gatherValues(job, own);
    together(job, [&] {
      for (size_t index = 0; index < round.size(); ++index) {
        TokenFile &file = *round[index];
        if (file.tokenCount != findings[index].tokenCount)
          throw InputError("{}: {}.bin has {} tokens, but {} on rank {}; give all hosts the same "
                           "files",
                           file.key, file.prefix, file.tokenCount, findings[index].tokenCount,
                           index);
        file.hash = findings[index].hash;
        file.indexHash = findings[index].indexHash;
      }
    });
  }
  return {files.begin(), files.end()};
}

bool TokenFile::isWhole(const std::string &prefix) try {
  TokenFile({"", prefix, Content::Ids}, 0).checkIndex();
  return true;
} catch (const InputError &) {
  return false;
}

InputError TokenFile::badIndex(const std::string &reason) const {
  return InputError("{}: {}.idx {}; copy or prepare the data again", key, prefix, reason);
}

void TokenFile::readHeader() {
  InputFile index(prefix + ".idx");
  std::array<std::byte, headerBytes> header{};
  if (index.size() >= headerBytes)
    index.read(0, header);
  if (std::memcmp(header.data(), magic.data(), magic.size()) != 0)
    throw badIndex("is not a Megatron index");
  if (int64_t version = load<int64_t>(&header[9]); version != 1)
    throw badIndex(fmt::format("has version {}, but only version 1 is known", version));
  auto code = static_cast<uint8_t>(header[17]);
  type = std::ranges::find(tokenTypes, code, &TokenType::code);
  if (type == tokenTypes.end())
    throw badIndex(fmt::format("has type code {}, but tokens need an integer type", code));

  sequences = load<int64_t>(&header[18]);
  boundaries = load<int64_t>(&header[26]);
  uint64_t room = index.size() - headerBytes;
  if (sequences > room / 12 || boundaries > (room - 12 * sequences) / 8)
    throw badIndex(fmt::format("is truncated: {} bytes cannot list {} sequences and {} boundaries",
                               index.size(), sequences, boundaries));
}

void TokenFile::checkIndex() const {
  InputFile index(prefix + ".idx");
  uint64_t listed = 0;
  std::vector<int32_t> lengths;
  std::vector<uint64_t> starts;
  for (uint64_t first = 0; first < sequences; first += pieceElements) {
    lengths.resize(std::min(pieceElements, sequences - first));
    starts.resize(lengths.size());
    index.read(headerBytes + 4 * first, std::as_writable_bytes(std::span(lengths)));
    index.read(headerBytes + 4 * sequences + 8 * first, std::as_writable_bytes(std::span(starts)));
    for (size_t at = 0; at < lengths.size(); ++at) {
      if (lengths[at] < 0 || starts[at] != listed * type->bytes)
        throw badIndex(fmt::format("is damaged: sequence {} has {} tokens at byte {}, but must "
                                   "follow the one before",
                                   first + at, lengths[at], starts[at]));
      listed += lengths[at];
    }
  }
  if (listed * type->bytes != binBytes)
    throw badIndex(fmt::format("lists {} bytes of tokens, but {}.bin has {}", listed * type->bytes,
                               prefix, binBytes));
}

// This does not go through the mapping, which would leave the whole file resident.
uint64_t TokenFile::scan() const {
  InputFile bin(prefix + ".bin");
  Hasher hasher;
  std::vector<std::byte> stored;
  std::vector<int32_t> tokens;
  for (uint64_t first = 0; first < tokenCount; first += pieceElements) {
    tokens.resize(std::min(pieceElements, tokenCount - first));
    stored.resize(tokens.size() * type->bytes);
    bin.read(first * type->bytes, stored);
    if (!type->convert(stored.data(), tokens, vocabulary, takesNegative)) {
      size_t at = 0;
      while (type->convert(&stored[at * type->bytes], std::span(tokens).first(1), vocabulary,
                           takesNegative))
        ++at;
      throw InputError(
          "{}: token {} of {}.bin has id {}, but the model's vocabulary has ids 0 to "
          "{}. If this model's tokenizer made it, that has more tokens than the model, "
          "so grow the model with transformers' resize_token_embeddings; otherwise "
          "prepare the data with this model's tokenizer",
          key, first + at, prefix, type->load(&stored[at * type->bytes]), vocabulary - 1);
    }
    hasher.add(std::as_bytes(std::span(tokens)));
  }
  return hasher.value();
}

uint64_t TokenFile::hashIndex() const {
  Hasher hasher;
  hasher.add(InputFile(prefix + ".idx"));
  return hasher.value();
}

void TokenFile::checkUnchanged() const {
  mapping->checkUnchanged([this] { return scan() == hash; });
  indexMapping->checkUnchanged([this] { return hashIndex() == indexHash; });
}

TokenFile::Run TokenFile::sequence(uint64_t number) const {
  const std::byte *lengths = indexMapping->data() + headerBytes, *starts = lengths + 4 * sequences;
  return {load<int64_t>(starts + 8 * number) / type->bytes,
          static_cast<uint64_t>(load<int32_t>(lengths + 4 * number))};
}

// A boundary is the number of a document's first sequence.
uint64_t TokenFile::nextDocument(uint64_t token) const {
  const std::byte *numbers = indexMapping->data() + headerBytes + 12 * sequences;
  uint64_t found = tokenCount;
  for (uint64_t low = 0, high = boundaries; low < high;) {
    uint64_t middle = (low + high) / 2, number = load<int64_t>(numbers + 8 * middle);
    uint64_t first = number < sequences ? sequence(number).first : tokenCount;
    if (first > token)
      found = first, high = middle;
    else
      low = middle + 1;
  }
  return found;
}

std::vector<int32_t> TokenFile::tokensAt(uint64_t first, uint64_t count) const {
  std::vector<int32_t> tokens(count);
  read(first, tokens);
  return tokens;
}

std::span<const std::byte> TokenFile::bytesOf(Run run) const {
  if (run.first > tokenCount || run.count > tokenCount - run.first)
    throw indexMapping->changed();
  return {mapping->data() + run.first * type->bytes, run.count * type->bytes};
}

void TokenFile::read(uint64_t first, std::span<int32_t> tokens) const {
  if (!type->convert(mapping->data() + first * type->bytes, tokens, vocabulary, takesNegative))
    throw mapping->changed();
}

} // namespace lfc::runtime
