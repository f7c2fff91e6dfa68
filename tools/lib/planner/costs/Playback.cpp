#include "tools/lib/planner/costs/Playback.h"

#include "runtime/support/Error.h"
#include "tools/lib/planner/costs/Step.h"

#include <array>
#include <map>
#include <utility>

namespace lfc::costs {
namespace {

class Channel {
public:
  /// Returns the message's place on the channel.
  size_t start(bool sending, double time, double duration) {
    size_t place = starts[sending].size();
    starts[sending].push_back(time);
    if (place < starts[!sending].size())
      arrivals.push_back(
          std::max({time, starts[!sending][place], place > 0 ? arrivals.back() : 0}) + duration);
    return place;
  }

  /// Of the messages whose two ends have started.
  std::vector<double> arrivals;

private:
  std::array<std::vector<double>, 2> starts;
};

class Player {
public:
  Player(const schema::Artifact &artifact, uint32_t rank, const Durations &durations)
      : artifact(artifact), rank(rank), program(*artifact.programs()->Get(rank)),
        durations(durations) {}

  bool isDone() const { return next == stepInvocations(program).size(); }

  /// Goes on until it must wait for another rank, and returns whether it moved.
  bool advance(std::vector<Channel> &channels) {
    const auto &invocations = stepInvocations(program);
    uint32_t first = next;
    while (next < invocations.size() && perform(*invocations.Get(next), channels))
      ++next;
    return next > first;
  }

  double time = 0;
  std::vector<Span> spans;

private:
  bool perform(const schema::Invocation &invocation, std::vector<Channel> &channels) {
    uint32_t index = invocation.index();
    if (invocation.action() == schema::Action::Run) {
      spans.push_back({next, time, time + durations.tasks[index]});
      time = spans.back().end;
      return true;
    }
    const schema::Transfer &transfer = *program.transfers()->Get(index);
    Channel &channel = channels[transfer.channel()];
    size_t &message = messages[{index, invocation.micro_batch()}];
    if (invocation.action() == schema::Action::Start) {
      message = channel.start(sends(artifact, rank, transfer), time, durations.transfers[index]);
      return true;
    }
    if (message >= channel.arrivals.size())
      return false;
    time = std::max(time, channel.arrivals[message]);
    return true;
  }

  const schema::Artifact &artifact;
  uint32_t rank;
  const schema::Program &program;
  const Durations &durations;
  uint32_t next = 0;
  /// The place on its channel of each transfer and micro-batch.
  std::map<std::pair<uint32_t, uint32_t>, size_t> messages;
};

} // namespace

double Timeline::idleShare() const {
  double idle = 0;
  for (const std::vector<Span> &spans : ranks) {
    double busyUntil = 0;
    for (const Span &span : spans)
      idle += span.start - std::exchange(busyUntil, span.end);
    idle += end - busyUntil;
  }
  return end > 0 ? idle / (end * static_cast<double>(ranks.size())) : 0;
}

Timeline play(const schema::Artifact &artifact, const std::vector<Durations> &ofRanks) {
  std::vector<Channel> channels(artifact.channels()->size());
  std::vector<Player> players;
  players.reserve(ofRanks.size());
  for (uint32_t rank = 0; rank < ofRanks.size(); ++rank)
    players.emplace_back(artifact, rank, ofRanks[rank]);
  for (bool moved = true; moved;) {
    moved = false;
    for (Player &player : players)
      moved |= player.advance(channels);
  }

  Timeline timeline;
  for (Player &player : players) {
    if (!player.isDone())
      throw InputError("pipeline rank {} of this artifact would wait for ever; compile it again",
                       timeline.ranks.size());
    timeline.end = std::max(timeline.end, player.time);
    timeline.ranks.push_back(std::move(player.spans));
  }
  return timeline;
}

double idleShare(const schema::Artifact &artifact) {
  std::vector<Durations> units;
  for (const schema::Program *program : *artifact.programs()) {
    Durations &own = units.emplace_back();
    own.transfers.resize(program->transfers()->size());
    for (const schema::Task *task : *program->tasks())
      own.tasks.push_back(
          static_cast<double>(flatbuffers::GetStringView(task->parts()).size() +
                              flatbuffers::GetStringView(task->second_parts()).size()));
  }
  return play(artifact, units).idleShare();
}

} // namespace lfc::costs
