// A rank's tie to the lfc-run that started it, if one did. It is a local socket, since mpirun,
// which may stand between the two, passes on no descriptor, signal or status as it is.

#pragma once

#include <sys/socket.h>

#include <array>
#include <cstring>

namespace lfc::runtime {

/// Takes over the supervisor's standard streams. From then on, this process says each second that
/// it lives, and is killed as soon as the supervisor hangs up or dies.
void attachIfSupervised(int rank);
/// Says that this rank has ended in order. False if there is nobody to tell.
bool reportIfSupervised(int status);
/// Has the supervisor kill every rank. Returns only if there is none.
void abortIfSupervised(int status);

/// From a rank to its supervisor.
struct RankReport {
  enum Kind : int { Attached, Lives, Ended, Aborts } kind;
  /// The rank's number, or its exit status.
  int value;
};

/// The supervisor's answer to `Attached`, which carries its three descriptors.
class Welcome {
public:
  using Streams = std::array<int, 3>;

  explicit Welcome(Streams streams = {-1, -1, -1}) {
    cmsghdr *part = CMSG_FIRSTHDR(&message);
    part->cmsg_len = CMSG_LEN(sizeof streams);
    part->cmsg_level = SOL_SOCKET;
    part->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(part), streams.data(), sizeof streams);
  }
  Welcome(Welcome &&) = delete;

  msghdr *header() { return &message; }
  Streams streams() const {
    Streams streams;
    std::memcpy(streams.data(), &control[CMSG_LEN(0)], sizeof streams);
    return streams;
  }

private:
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Streams))> control = {};
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = control.size()};
};

} // namespace lfc::runtime
