// A library that is preloaded into the mpirun of a run on one machine. Open MPI 4 and 5 bind their
// control ports to all interfaces whatever their settings say; this makes that the loopback.

#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

extern "C" [[gnu::visibility("default")]] int bind(int socket, const sockaddr *address,
                                                   socklen_t length) noexcept {
  sockaddr_in four{};
  sockaddr_in6 six{};
  const void *chosen = address;
  if (length >= sizeof four && address->sa_family == AF_INET) {
    std::memcpy(&four, address, length = sizeof four);
    if (four.sin_addr.s_addr == htonl(INADDR_ANY))
      four.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    chosen = &four;
  } else if (length >= sizeof six && address->sa_family == AF_INET6) {
    std::memcpy(&six, address, length = sizeof six);
    if (IN6_IS_ADDR_UNSPECIFIED(&six.sin6_addr))
      six.sin6_addr = in6addr_loopback;
    chosen = &six;
  }
  return static_cast<int>(syscall(SYS_bind, socket, chosen, length));
}
