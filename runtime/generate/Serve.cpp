#include "runtime/generate/Serve.h"

#include "runtime/data/Permutation.h"
#include "runtime/generate/Rows.h"
#include "runtime/generate/Sampler.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/support/Error.h"
#include "runtime/support/Json.h"
#include "runtime/train/LoadModel.h"
#include "runtime/weights/ModelFolder.h"

#include <nlohmann/json.hpp>

#include <charconv>
#include <iostream>

using nlohmann::json;

namespace lfc::runtime {
namespace {

using Tokens = CachedRows::Tokens;

std::string decodeHexadecimal(std::string_view text) {
  std::string bytes(text.size() / 2, '\0');
  bool isSound = text.size() % 2 == 0;
  for (size_t at = 0; isSound && at < bytes.size(); ++at) {
    uint8_t byte = 0;
    const char *pair = &text[2 * at];
    isSound = std::from_chars(pair, pair + 2, byte, 16).ptr == pair + 2;
    bytes[at] = static_cast<char>(byte);
  }
  if (!isSound)
    throw InputError("has images that are not in hexadecimal");
  return bytes;
}

/// Its methods throw InputError for a bad request, and have then changed nothing.
class Server {
public:
  Server(const schema::Artifact &artifact, Stepper &stepper)
      : artifact(artifact), rows(artifact, stepper) {}

  json answer(const json &request) {
    if (request.contains("start"))
      return start(request);
    if (request.contains("next"))
      return next(request.at("next").get<std::vector<bool>>());
    if (request.contains("score"))
      return score(request);
    throw InputError("a request must have `start`, `next` or `score`");
  }

private:
  Tokens readTokens(const json &list) const {
    Tokens tokens;
    for (int64_t token : list.get<std::vector<int64_t>>()) {
      if (token < 0 || std::cmp_greater_equal(token, artifact.model()->vocabulary()))
        throw InputError("a token has id {}, but the model's vocabulary has ids 0 to {}; use the "
                         "model's own tokenizer",
                         token, artifact.model()->vocabulary() - 1);
      tokens.push_back(static_cast<int32_t>(token));
    }
    return tokens;
  }

  std::vector<Tokens> readRows(const json &lists) const {
    if (!lists.is_array() || lists.size() > artifact.micro_batch_size())
      throw InputError("a request may have a list of at most {} rows", artifact.micro_batch_size());
    std::vector<Tokens> all;
    for (const json &list : lists)
      all.push_back(readTokens(list));
    return all;
  }

  void checkLength(size_t inputs) const {
    if (inputs == 0 || inputs > artifact.seq_length())
      throw InputError("a row has {} input tokens, but must have 1 to {}; change --length", inputs,
                       artifact.seq_length());
  }

  std::vector<std::string> readImages(const json &request,
                                      const std::vector<Tokens> &prompts) const {
    auto images = request.value("images", std::vector<std::string>(prompts.size()));
    if (images.size() != prompts.size())
      throw InputError("`images` needs an entry for each of the {} rows", prompts.size());
    const ImageFormat format = sequenceFormatOf(artifact).images;
    for (size_t row = 0; row < images.size(); ++row)
      try {
        if (!images[row].empty() && format.patches == 0)
          throw InputError("has an image, but the model takes none");
        images[row] = decodeHexadecimal(images[row]);
        checkImages(std::as_bytes(std::span(images[row])), prompts[row], format);
        if (uint64_t patches = patchesFor(prompts[row], format); patches > format.patches)
          throw InputError("has {} patches, but there is room for {}; raise --patches", patches,
                           format.patches);
      } catch (const InputError &error) {
        throw InputError("row {} {}", row + 1, error.what());
      }
    return images;
  }

  json start(const json &request) {
    std::vector<Tokens> prompts = readRows(request.at("start"));
    for (const Tokens &prompt : prompts)
      checkLength(prompt.size());
    Sampling wanted{request.value("temperature", 0.0), request.value("top_k", uint64_t{0}),
                    request.value("top_p", 1.0)};
    auto own = request.value("seeds", std::vector<uint64_t>(prompts.size()));
    if (own.size() != prompts.size() || !(wanted.temperature >= 0) || !(wanted.topP > 0))
      throw InputError(
          "`start` needs a seed for each row, a temperature from 0 and a top_p above 0");
    float penalty = request.value("repetition_penalty", 1.0F);
    if (!(penalty > 0))
      throw InputError("repetition_penalty is {}, but must be above 0", penalty);
    rows.setImages(prompts, readImages(request, prompts));
    repetitionPenalty = penalty;
    std::tie(texts, sampling, seeds) = std::tuple(std::move(prompts), wanted, std::move(own));
    return next(std::vector(texts.size(), true));
  }

  json next(const std::vector<bool> &wanted) {
    if (wanted.size() != texts.size())
      throw InputError("`next` needs a flag for each of the {} rows that were started",
                       texts.size());
    std::vector<CachedRows::Feed> feeds(texts.size());
    for (size_t row = 0; row < texts.size(); ++row)
      if (wanted[row]) {
        checkLength(texts[row].size());
        feeds[row].inputs = texts[row];
      }
    std::vector<CachedRows::Result> results = rows.advance(feeds);
    json tokens = json::array();
    for (size_t row = 0; row < texts.size(); ++row) {
      if (wanted[row]) {
        double uniform =
            static_cast<double>(splitMix(seeds[row], texts[row].size()) >> 11) * 0x1p-53;
        penalizeRepetition(results[row].logits, texts[row], repetitionPenalty);
        texts[row].push_back(sample(results[row].logits, sampling, uniform));
      }
      tokens.push_back(wanted[row] ? json(texts[row].back()) : json());
    }
    return {{"tokens", tokens}};
  }

  json score(const json &request) {
    std::vector<Tokens> all = readRows(request.at("score"));
    std::vector<std::optional<Tokens>> choices(all.size());
    std::vector<CachedRows::Feed> feeds;
    for (size_t row = 0; row < all.size(); ++row) {
      std::span<const int32_t> tokens = all[row];
      auto from = request.at("from").at(row).get<int64_t>();
      if (from < 1 || from > std::ssize(tokens))
        throw InputError("`from` is {}, but must be from 1 to the row's {} tokens", from,
                         tokens.size());
      if (request.contains("choices") && !request.at("choices").at(row).is_null())
        choices[row] = readTokens(request.at("choices").at(row));
      feeds.push_back({tokens.first(tokens.size() - 1), tokens.subspan(from)});
      checkLength(tokens.size() - (choices[row] ? 0 : 1));
    }
    // What follows a row's last token takes that as one more input.
    std::vector<CachedRows::Feed> whole(all.size());
    for (size_t row = 0; row < all.size(); ++row) {
      if (choices[row])
        (feeds[row].targets.empty() ? feeds : whole)[row].inputs = all[row];
    }
    if (artifact.vision()) // whatever was started loses its images
      texts.clear();
    rows.setImages({}, {});
    std::vector<CachedRows::Result> results = rows.advance(feeds), later = rows.advance(whole);

    json reply;
    for (const char *key : {"log_probabilities", "greedy", "choice_log_probabilities", "likeliest"})
      reply[key] = json::array();
    for (size_t row = 0; row < all.size(); ++row) {
      reply["log_probabilities"].push_back(results[row].logProbabilities);
      reply["greedy"].push_back(results[row].isGreedy);
      const std::vector<float> &logits = (whole[row].inputs.empty() ? results : later)[row].logits;
      json each;
      if (const std::optional<Tokens> &own = choices[row]) {
        each = json::array();
        for (double total = logSumExp(logits); int32_t token : *own)
          each.push_back(logits[token] - total);
      }
      reply["choice_log_probabilities"].push_back(each);
      reply["likeliest"].push_back(choices[row] ? json(likeliest(logits)) : json());
    }
    return reply;
  }

  const schema::Artifact &artifact;
  CachedRows rows;
  /// What was last started: each row's prompt and the tokens drawn since.
  std::vector<Tokens> texts;
  Sampling sampling;
  float repetitionPenalty = 1;
  std::vector<uint64_t> seeds;
};

void answerAll(const schema::Artifact &artifact, Stepper &stepper, Job &job) {
  auto reply = [&](const json &message) {
    if (job.rank() == 0)
      std::cout << message.dump(-1, ' ', false, json::error_handler_t::replace) << '\n'
                << std::flush;
  };
  auto nextLine = [] {
    std::string line;
    return std::getline(std::cin, line) ? line + '\n' : "";
  };
  Server server(artifact, stepper);
  reply({{"batch", artifact.micro_batch_size()}, {"length", artifact.seq_length()}});
  for (std::string line; !(line = askFirstRank(job, nextLine)).empty();) {
    try {
      reply(server.answer(parseJson(line, "the request")));
    } catch (const InputError &error) {
      reply({{"error", error.what()}});
    } catch (const json::exception &error) {
      reply({{"error", fmt::format("the request is of the wrong form: {}", error.what())}});
    }
  }
}

} // namespace

void serve(const ArtifactFile &artifact, const RunOptions &options,
           const Environment &environment) {
  Job &job = *environment.job;
  if ((*artifact).objective() != schema::Objective::Generate)
    throw Shared<InputError>("--serve needs an artifact that generates, but this one trains; use "
                             "`lfc generate`");
  if (job.size() != rankCount(*artifact))
    throw Shared<InputError>("the artifact is for {} ranks, but this job has {}; start that many",
                             rankCount(*artifact), job.size());
  if ((*artifact).adapter() && !options.loraInit)
    throw Shared<InputError>("the artifact has an adapter; add lora.init=FOLDER");
  onFirstRank(job, [&] {
    checkModelConfig(options.model, options.modelOverrides,
                     (*artifact).model()->config()->string_view());
  });
  checkModelFolder(*artifact, options.model, job);
  std::unique_ptr<Device> device = environment.openDevice(*artifact, job);
  std::unique_ptr<Stepper> stepper;
  together(job, [&] {
    stepper = std::make_unique<Stepper>(*artifact, job.rank(), std::move(device), options);
  });
  loadModel(*artifact, options.model, stepper.get(), job);
  if (options.loraInit)
    loadAdapter(*artifact, "lora.init", *options.loraInit, stepper.get(), job);
  try {
    stepper->refresh();
    answerAll(*artifact, *stepper, job);
  } catch (const SharedError &) {
    throw;
  } catch (...) {
    if (job.size() > 1) // as `abandon` explains
      std::ignore = stepper.release();
    throw;
  }
}

} // namespace lfc::runtime
