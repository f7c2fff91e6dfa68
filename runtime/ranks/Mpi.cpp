#include "runtime/ranks/Mpi.h"

#include "runtime/ranks/SupervisorLink.h"
#include "runtime/support/Error.h"

#include <dlfcn.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <thread>

namespace lfc::runtime {
namespace {

constexpr const char *libraryFile = "libmpi.so.40";

class MpiJob final : public Job {
public:
  MpiJob() {
    // For the few calls that block inside the library.
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", /*overwrite=*/0);
    // Among up to four members, the default goes 8 KiB to a poll, which is 20 times slower.
    setenv("OMPI_MCA_coll_libnbc_ireduce_algorithm", "binomial", /*overwrite=*/0);
    int provided = 0;
    mpi.check(mpi.MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided), "start");
    mpi.MPI_Comm_set_errhandler(mpi.world, mpi.returnErrors);
    mpi.MPI_Comm_rank(mpi.world, &ownRank);
    mpi.MPI_Comm_size(mpi.world, &rankCount);
  }
  ~MpiJob() override { mpi.MPI_Finalize(); }

  int rank() const override { return ownRank; }
  int size() const override { return rankCount; }

  void allGather(std::span<const std::byte> own, std::span<std::byte> all) override {
    if (own.size() > INT_MAX)
      throw RunError("MPI cannot gather {} bytes from each rank", own.size());
    auto count = static_cast<int>(own.size());
    finish(mpi.MPI_Iallgather(own.data(), count, mpi.byte, all.data(), count, mpi.byte, mpi.world,
                              &request));
  }

  void send(int to, std::span<const std::byte> bytes) override {
    for (size_t done = 0; done < bytes.size(); done += pieceBytes)
      finish(mpi.MPI_Isend(&bytes[done], std::min(pieceBytes, bytes.size() - done), mpi.byte, to,
                           jobTag, mpi.world, &request));
  }

  void receive(int from, std::span<std::byte> bytes) override {
    for (size_t done = 0; done < bytes.size(); done += pieceBytes)
      finish(mpi.MPI_Irecv(&bytes[done], std::min(pieceBytes, bytes.size() - done), mpi.byte, from,
                           jobTag, mpi.world, &request));
  }

  [[noreturn]] void abort(int status) override {
    abortIfSupervised(status);
    mpi.MPI_Abort(mpi.world, status);
    std::_Exit(status);
  }

private:
  /// MPI's counts are ints.
  static constexpr size_t pieceBytes = 1 << 30;

  void finish(int posted) {
    mpi.check(posted, "reach another rank");
    for (Backoff backoff; !mpi.areDone({&request, 1});)
      backoff.pause();
  }

  const Mpi &mpi = Mpi::get();
  int ownRank = 0, rankCount = 1;
  MPI_Request request = nullptr;
};

} // namespace

void *Mpi::open() {
  // Global, as some builds' plugins expect to find the library's symbols so.
  void *opened = dlopen(libraryFile, RTLD_NOW | RTLD_GLOBAL);
  if (!opened)
    throw InputError("these ranks talk through Open MPI, which does not load: {}; install Open MPI "
                     "4 or 5 (openmpi-bin on Debian), or add its folder to LD_LIBRARY_PATH",
                     dlerror());
  return opened;
}

void *Mpi::symbol(const char *name) const {
  void *address = dlsym(library, name);
  if (!address)
    throw InputError("{} lacks {}; install Open MPI 4 or 5", libraryFile, name);
  return address;
}

const Mpi &Mpi::get() {
  static const Mpi mpi;
  return mpi;
}

void Mpi::check(int result, const char *action) const {
  if (result == MPI_SUCCESS)
    return;
  std::array<char, MPI_MAX_ERROR_STRING + 1> text = {};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  throw RunError("MPI could not {}: {}", action, text.data());
}

bool Mpi::areDone(std::span<MPI_Request> requests) const {
  int done = 0;
  check(MPI_Testall(requests.size(), requests.data(), &done, MPI_STATUSES_IGNORE),
        "finish a message");
  return done != 0;
}

void Backoff::pause() {
  using namespace std::chrono_literals;
  if (std::chrono::steady_clock::now() - start < 1ms)
    std::this_thread::yield();
  else
    std::this_thread::sleep_for(50us);
}

std::unique_ptr<Job> openMpiJob() { return std::make_unique<MpiJob>(); }

} // namespace lfc::runtime
