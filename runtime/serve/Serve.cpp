#include "runtime/serve/Serve.h"

#include "runtime/data/Permutation.h"
#include "runtime/generate/Sampler.h"
#include "runtime/generate/Sequences.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/support/Error.h"
#include "runtime/support/Json.h"
#include "runtime/train/LoadModel.h"
#include "runtime/train/Start.h"

#include <nlohmann/json.hpp>

#include <charconv>
#include <iostream>

namespace lfc::runtime {
namespace {

using Tokens = CachedSequences::Tokens;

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
  Server(const schema::Artifact &artifact, Stepper &stepper, int rank)
      : artifact(artifact), sequences(artifact, stepper, rank) {}

  json answer(const json &request) {
    if (request.contains("reward") != (findOutput(artifact, "rewards") != nullptr))
      throw InputError(
          "a request must have `reward` if the model is a reward model, and only then");
    if (request.contains("reward"))
      return reward(request.at("reward"));
    if (request.contains("start"))
      return start(request);
    if (request.contains("next"))
      return next(request.at("next"));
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

  std::vector<Tokens> readSequences(const json &lists) const {
    if (!lists.is_array() || lists.size() > artifact.micro_batch_size())
      throw InputError("a request may have a list of at most {} sequences",
                       artifact.micro_batch_size());
    std::vector<Tokens> all;
    for (const json &list : lists)
      all.push_back(readTokens(list));
    return all;
  }

  void checkLength(size_t inputs) const {
    if (inputs == 0 || inputs > artifact.seq_length())
      throw InputError("a sequence has {} input tokens, but must have 1 to {}; change --length",
                       inputs, artifact.seq_length());
  }

  std::vector<std::string> readImages(const json &request,
                                      const std::vector<Tokens> &prompts) const {
    auto images = request.value("images", std::vector<std::string>(prompts.size()));
    if (images.size() != prompts.size())
      throw InputError("`images` needs an entry for each of the {} sequences", prompts.size());
    const ImageFormat format = imageFormatOf(artifact);
    for (size_t sequence = 0; sequence < images.size(); ++sequence)
      try {
        if (!images[sequence].empty() && format.patches == 0)
          throw InputError("has an image, but the model takes none");
        images[sequence] = decodeHexadecimal(images[sequence]);
        checkImages(std::as_bytes(std::span(images[sequence])), prompts[sequence], format);
        if (uint64_t patches = patchesFor(prompts[sequence], format); patches > format.patches)
          throw InputError("has {} patches, but there is room for {}; raise --patches", patches,
                           format.patches);
      } catch (const InputError &error) {
        throw InputError("sequence {} {}", sequence + 1, error.what());
      }
    return images;
  }

  json start(const json &request) {
    std::vector<Tokens> prompts = readSequences(request.at("start"));
    for (const Tokens &prompt : prompts)
      checkLength(prompt.size());
    Sampling wanted{request.value("temperature", 0.0), request.value("top_k", uint64_t{0}),
                    request.value("top_p", 1.0)};
    auto own = request.value("seeds", std::vector<uint64_t>(prompts.size()));
    if (own.size() != prompts.size() || !(wanted.temperature >= 0) || !(wanted.topP > 0))
      throw InputError(
          "`start` needs a seed for each sequence, a temperature from 0 and a top_p above 0");
    float penalty = request.value("repetition_penalty", 1.0F);
    if (!(penalty > 0))
      throw InputError("repetition_penalty is {}, but must be above 0", penalty);
    sequences.setImages(prompts, readImages(request, prompts));
    repetitionPenalty = penalty;
    std::tie(texts, sampling, seeds) = std::tuple(std::move(prompts), wanted, std::move(own));
    return draw(std::vector(texts.size(), true));
  }

  /// An entry is a flag, or a prompt that takes a finished sequence's place.
  json next(const json &entries) {
    if (!entries.is_array() || entries.size() != texts.size())
      throw InputError("`next` needs a flag for each of the {} sequences that were started",
                       texts.size());
    std::vector<bool> wanted;
    std::vector<std::tuple<size_t, Tokens, uint64_t>> fresh;
    for (const json &entry : entries) {
      if (entry.is_object() && artifact.vision())
        throw InputError("a program that takes images starts all its sequences together");
      if (entry.is_object())
        fresh.emplace_back(wanted.size(), readTokens(entry.at("prompt")),
                           entry.value("seed", uint64_t{0}));
      wanted.push_back(entry.is_object() || entry.get<bool>());
      if (wanted.back())
        checkLength(
            (entry.is_object() ? std::get<1>(fresh.back()) : texts[wanted.size() - 1]).size());
    }
    for (auto &[sequence, prompt, seed] : fresh)
      std::tie(texts[sequence], seeds[sequence]) = std::tuple(std::move(prompt), seed);
    return draw(wanted);
  }

  /// The device draws from the whole softmax. To leave tokens out takes a sort, which the host
  /// does.
  json draw(const std::vector<bool> &wanted) {
    const bool onHost = sampling.topK > 0 || sampling.topP < 1 || repetitionPenalty != 1;
    auto bitsOf = [&](size_t sequence) {
      return splitMix(seeds[sequence], texts[sequence].size());
    };
    std::vector<Feed> feeds(texts.size());
    for (size_t sequence = 0; sequence < texts.size(); ++sequence)
      if (wanted[sequence])
        feeds[sequence] = {texts[sequence], {}, static_cast<int32_t>(bitsOf(sequence) >> 33)};
    std::vector<CachedSequences::Result> results = sequences.advance(
        feeds, {.temperature = static_cast<float>(sampling.temperature), .keepsLogits = onHost});
    json tokens = json::array();
    for (size_t sequence = 0; sequence < texts.size(); ++sequence) {
      CachedSequences::Result &result = results[sequence];
      if (wanted[sequence] && onHost) {
        penalizeRepetition(result.logits, texts[sequence], repetitionPenalty);
        result.token =
            sample(result.logits, sampling, static_cast<double>(bitsOf(sequence) >> 11) * 0x1p-53);
      }
      if (wanted[sequence])
        texts[sequence].push_back(result.token);
      tokens.push_back(wanted[sequence] ? json(result.token) : json());
    }
    return {{"tokens", tokens}};
  }

  json reward(const json &lists) {
    std::vector<Tokens> all = readSequences(lists);
    std::vector<Feed> feeds;
    for (Tokens &tokens : all) {
      checkLength(tokens.size());
      while (tokens.size() > 1 && tokens.back() == artifact.model()->padding_token())
        tokens.pop_back();
      feeds.push_back({tokens});
    }
    json rewards = json::array();
    for (const CachedSequences::Result &result : sequences.advance(feeds, {}))
      rewards.push_back(result.reward);
    return {{"rewards", rewards}};
  }

  json score(const json &request) {
    std::vector<Tokens> all = readSequences(request.at("score"));
    std::vector<std::optional<Tokens>> choices(all.size());
    std::vector<Feed> feeds;
    for (size_t sequence = 0; sequence < all.size(); ++sequence) {
      std::span<const int32_t> tokens = all[sequence];
      auto from = request.at("from").at(sequence).get<int64_t>();
      if (from < 1 || from > std::ssize(tokens))
        throw InputError("`from` is {}, but must be from 1 to the sequence's {} tokens", from,
                         tokens.size());
      if (request.contains("choices") && !request.at("choices").at(sequence).is_null())
        choices[sequence] = readTokens(request.at("choices").at(sequence));
      feeds.push_back({tokens.first(tokens.size() - 1), tokens.subspan(from)});
      checkLength(tokens.size() - (choices[sequence] ? 0 : 1));
    }
    // What follows a sequence's last token takes that as one more input.
    std::vector<Feed> whole(all.size());
    for (size_t sequence = 0; sequence < all.size(); ++sequence) {
      if (choices[sequence])
        (feeds[sequence].targets.empty() ? feeds : whole)[sequence].inputs = all[sequence];
    }
    if (artifact.vision()) // whatever was started loses its images
      texts.clear();
    sequences.setImages({}, {});
    const CachedSequences::Drawing drawing{.keepsLogits = request.contains("choices")};
    std::vector<CachedSequences::Result> results = sequences.advance(feeds, drawing),
                                         later = sequences.advance(whole, drawing);

    json reply;
    for (const char *key : {"log_probabilities", "greedy", "choice_log_probabilities", "likeliest"})
      reply[key] = json::array();
    for (size_t sequence = 0; sequence < all.size(); ++sequence) {
      reply["log_probabilities"].push_back(results[sequence].logProbabilities);
      reply["greedy"].push_back(results[sequence].isGreedy);
      const std::vector<float> &logits =
          (whole[sequence].inputs.empty() ? results : later)[sequence].logits;
      json each;
      if (const std::optional<Tokens> &own = choices[sequence]) {
        each = json::array();
        for (double total = logSumExp(logits); int32_t token : *own)
          each.push_back(logits[token] - total);
      }
      reply["choice_log_probabilities"].push_back(each);
      reply["likeliest"].push_back(choices[sequence] ? json(likeliest(logits)) : json());
    }
    return reply;
  }

  const schema::Artifact &artifact;
  CachedSequences sequences;
  /// What was last started: each sequence's prompt and the tokens drawn since.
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
  Server server(artifact, stepper, job.rank());
  reply({{"batch", artifact.micro_batch_size()},
         {"length", artifact.seq_length()},
         {"images", artifact.vision() != nullptr}});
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
  if (artifact->objective() != schema::Objective::Generate)
    throw Shared<InputError>("--serve needs an artifact that generates, but this one trains; use "
                             "`lfc generate`");
  if (job.size() != rankCount(*artifact))
    throw Shared<InputError>("the artifact is for {} ranks, but this job has {}; start that many",
                             rankCount(*artifact), job.size());
  if (artifact->adapter() && !options.loraInit)
    throw Shared<InputError>("the artifact has an adapter; add lora.init=FOLDER");
  onFirstRank(job, [&] { checkSameModel(*artifact->model(), options); });
  checkModelFolder(*artifact, options.model, job);
  std::unique_ptr<Stepper> stepper = makeStepper(*artifact, options, environment, job);
  loadModel(*artifact, options.model, stepper.get(), job);
  if (options.loraInit)
    loadAdapter(*artifact, "lora.init", *options.loraInit, stepper.get(), job);
  try {
    stepper->refresh();
    answerAll(*artifact, *stepper, job);
  } catch (const SharedError &) {
    throw;
  } catch (...) {
    abandon(stepper, job);
    throw;
  }
}

} // namespace lfc::runtime
