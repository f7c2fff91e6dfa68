#include "tools/lib/planner/costs/Playback.h"

#include "runtime/support/Error.h"
#include "tools/lib/planner/costs/Step.h"

#include <array>
#include <map>
#include <utility>

namespace lfc::costs {
namespace {

struct Channel {
  /// When each receive, and each send, started.
  std::array<std::vector<double>, 2> starts;
  /// Of the messages whose two ends have started.
  std::vector<double> arrivals;

  /// Returns the message's place on the channel.
  size_t start(bool sending, double time, double duration) {
    size_t place = starts[sending].size();
    starts[sending].push_back(time);
    if (place < starts[!sending].size())
      arrivals.push_back(
          std::max({time, starts[!sending][place], place > 0 ? arrivals.back() : 0}) + duration);
    return place;
  }
};

/// How far a pipeline rank has come.
struct Player {
  uint32_t next = 0;
  double time = 0;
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
  std::vector<Player> players(ofRanks.size());
  Timeline timeline{std::vector<std::vector<Span>>(ofRanks.size())};
  // Performs a rank's next invocation, unless it is done or must wait for another rank.
  auto advance = [&](uint32_t rank) {
    auto &[next, time, messages] = players[rank];
    const schema::Program &program = *artifact.programs()->Get(rank);
    if (next == stepInvocations(program).size())
      return false;
    const schema::Invocation &invocation = *stepInvocations(program)[next];
    uint32_t index = invocation.index();
    if (invocation.action() == schema::Action::Run) {
      time = timeline.ranks[rank].emplace_back(next, time, time + ofRanks[rank].tasks[index]).end;
    } else {
      const schema::Transfer &transfer = *program.transfers()->Get(index);
      Channel &channel = channels[transfer.channel()];
      size_t &message = messages[{index, invocation.micro_batch()}];
      if (invocation.action() == schema::Action::Start)
        message =
            channel.start(sends(artifact, rank, transfer), time, ofRanks[rank].transfers[index]);
      else if (message < channel.arrivals.size())
        time = std::max(time, channel.arrivals[message]);
      else
        return false;
    }
    ++next;
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);)
    for (uint32_t rank = 0; rank < players.size(); ++rank)
      while (advance(rank))
        moved = true;

  for (uint32_t rank = 0; rank < players.size(); ++rank) {
    if (players[rank].next < stepInvocations(*artifact.programs()->Get(rank)).size())
      throw InputError("pipeline rank {} of this artifact would wait for ever; compile it again",
                       rank);
    timeline.end = std::max(timeline.end, players[rank].time);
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
