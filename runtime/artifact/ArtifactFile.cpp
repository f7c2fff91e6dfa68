#include "runtime/artifact/ArtifactFile.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Hash.h"

#include <algorithm>
#include <cstring>
#include <optional>

namespace lfc::runtime {
namespace {

/// The root table's offset and the identifier.
constexpr size_t headerBytes = 8;
constexpr size_t checksumBytes = 8;

void checkIdentity(std::string_view start, uint64_t fileBytes, const std::string &name) {
  if (start.size() < headerBytes || !schema::ArtifactBufferHasIdentifier(start.data()))
    throw InputError("{} is not an lfc artifact; `lfc compile RECIPE -o X.lfc` makes one", name);
  if (fileBytes < headerBytes + checksumBytes || fileBytes >= FLATBUFFERS_MAX_BUFFER_SIZE)
    throw InputError("{} is truncated or damaged: no artifact has {} bytes; copy or compile it "
                     "again",
                     name, fileBytes);
}

/// Trusts nothing but this one field, as the rest of a newer artifact may not verify.
std::optional<uint32_t> readVersion(const uint8_t *buffer, size_t bytes) {
  flatbuffers::Verifier verifier(buffer, bytes);
  flatbuffers::uoffset_t rootOffset = verifier.VerifyOffset(0);
  const auto *root = reinterpret_cast<const flatbuffers::Table *>(buffer + rootOffset);
  constexpr auto field = schema::Artifact::VT_FORMAT_VERSION;
  if (rootOffset == 0 || !root->VerifyTableStart(verifier) ||
      !root->VerifyField<uint32_t>(verifier, field, alignof(uint32_t)))
    return std::nullopt;
  return root->GetField<uint32_t>(field, 0);
}

/// FlatBuffers' verifier checks that a vector's length is aligned, but not elements that are wider.
bool hasAlignedVectors(const flatbuffers::Table &table, const flatbuffers::TypeTable &type) {
  using namespace flatbuffers;
  for (size_t field = 0; field < type.num_elems; ++field) {
    TypeCode code = type.type_codes[field];
    const TypeTable *inner = code.sequence_ref >= 0 ? type.type_refs[code.sequence_ref]() : nullptr;
    voffset_t place = FieldIndexToOffset(static_cast<voffset_t>(field));
    bool isSequence = code.base_type == ET_SEQUENCE;
    if (isSequence && inner->st == ST_UNION) {
      auto member = table.GetField<uint8_t>(FieldIndexToOffset(field - 1), 0);
      if (member == 0 || member >= inner->num_elems)
        continue;
      inner = inner->type_refs[inner->type_codes[member].sequence_ref]();
    }
    bool isTable = isSequence && inner->st == ST_TABLE;
    if (!table.CheckField(place) || (!code.is_repeating && !isTable))
      continue;
    if (!code.is_repeating) {
      if (!hasAlignedVectors(*table.GetPointer<const Table *>(place), *inner))
        return false;
      continue;
    }
    const auto &vector = *table.GetPointer<const Vector<Offset<Table>> *>(place);
    auto isWide = [](TypeCode each) {
      return each.base_type == ET_LONG || each.base_type == ET_ULONG || each.base_type == ET_DOUBLE;
    };
    if (isTable) {
      for (const Table *element : vector)
        if (!hasAlignedVectors(*element, *inner))
          return false;
    } else if (isSequence
                   ? std::ranges::any_of(std::span(inner->type_codes, inner->num_elems), isWide)
                   : isWide(code)) {
      if (vector.size() > 0 && reinterpret_cast<uintptr_t>(vector.Data()) % sizeof(uint64_t) != 0)
        return false;
    }
  }
  return true;
}

constexpr auto current = static_cast<uint32_t>(schema::FormatVersion::Current);

std::string readArtifact(const std::filesystem::path &path) {
  // A foreign file may be huge, so look at its start before reading the rest.
  InputFile file(path);
  std::string start(std::min<uint64_t>(file.size(), headerBytes), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  checkIdentity(start, file.size(), path.string());
  return readFile(path);
}

/// The FlatBuffer of a file that is whole and not too new, aligned for its widest scalar.
struct Unsealed {
  Unsealed(std::string_view file, const std::string &name) : bytes(file.size() - checksumBytes) {
    checkIdentity(file, file.size(), name);
    uint64_t checksum = 0;
    std::memcpy(&checksum, file.data() + bytes, checksumBytes);
    if (checksum != hashText(file.substr(0, bytes)))
      throw InputError(
          "{} is truncated or damaged: its checksum does not match; copy or compile it "
          "again",
          name);
    words.resize((bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t));
    std::memcpy(words.data(), file.data(), bytes);
    version = readVersion(data(), bytes).value_or(0);
    if (version > current)
      throw InputError("{} has artifact format version {}, but this lfc reads versions up to {}; "
                       "use a newer lfc, or compile the recipe with this one",
                       name, version, current);
  }

  const uint8_t *data() const { return reinterpret_cast<const uint8_t *>(words.data()); }

  flatbuffers::Verifier verifier() const {
    // A table takes at least four bytes, so only a file that shares tables many times over has
    // more.
    flatbuffers::Verifier::Options limits;
    limits.max_tables = std::max<size_t>(limits.max_tables, bytes);
    return flatbuffers::Verifier(data(), bytes, limits);
  }

  size_t bytes;
  std::vector<uint64_t> words;
  uint32_t version = 0;
};

[[noreturn]] void refuseMalformed(const std::string &name) {
  throw InputError("{} is not a well-formed artifact; compile it again", name);
}

} // namespace

ArtifactSource ArtifactSource::load(const std::filesystem::path &path) {
  using schema::Artifact;
  Unsealed file(readArtifact(path), path.string());
  flatbuffers::Verifier verifier = file.verifier();
  const auto *root = flatbuffers::GetRoot<flatbuffers::Table>(file.data());
  auto has = [&](auto field) { return root->VerifyOffsetRequired(verifier, field); };
  // The rest of such a table may have changed.
  auto hasTextIn = [&](auto field, auto textField) {
    const auto *table = has(field) ? root->GetPointer<const flatbuffers::Table *>(field) : nullptr;
    return table && table->VerifyTableStart(verifier) &&
           table->VerifyOffsetRequired(verifier, textField) &&
           verifier.VerifyString(
               table->template GetPointer<const flatbuffers::String *>(textField));
  };
  const Artifact &old = *schema::GetArtifact(file.data());
  if (file.version == 0 || !has(Artifact::VT_RECIPE) || !verifier.VerifyString(old.recipe()) ||
      !has(Artifact::VT_PRECISION) || !verifier.VerifyString(old.precision()) ||
      !hasTextIn(Artifact::VT_TARGET, schema::Target::VT_NAME) ||
      !hasTextIn(Artifact::VT_MODEL, schema::Model::VT_CONFIG))
    refuseMalformed(path.string());
  return {file.version, old.recipe()->str(), old.model()->config()->str(),
          old.target()->name()->str(), old.precision()->str()};
}

ArtifactFile ArtifactFile::load(const std::filesystem::path &path) {
  return fromBytes(readArtifact(path), path.string());
}

ArtifactFile ArtifactFile::fromBytes(std::string_view bytes, const std::string &name) {
  Unsealed unsealed(bytes, name);
  if (unsealed.version > 0 && unsealed.version < current)
    throw InputError("{0} has artifact format version {1}, but this lfc runs version {2}; "
                     "`lfc upgrade {0}` compiles it again",
                     name, unsealed.version, current);
  if (flatbuffers::Verifier verifier = unsealed.verifier();
      unsealed.version == 0 || !schema::VerifyArtifactBuffer(verifier) ||
      !hasAlignedVectors(*flatbuffers::GetRoot<flatbuffers::Table>(unsealed.data()),
                         *schema::ArtifactTypeTable()))
    refuseMalformed(name);
  ArtifactFile file;
  file.words = std::move(unsealed.words);
  verifyArtifact(*file, name);
  return file;
}

std::string sealArtifact(std::string_view flatBuffer) {
  uint64_t checksum = hashText(flatBuffer);
  return std::string(flatBuffer).append(reinterpret_cast<const char *>(&checksum), checksumBytes);
}

} // namespace lfc::runtime
