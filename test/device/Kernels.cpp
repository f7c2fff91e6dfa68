// A host module, as the compiler would write one.

#include "test/device/KernelTraits.h"

#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdint>

/// (x, y): y += sin(x). An item that ran twice or never would show.
extern "C" void addSine(void *const *arguments, int64_t begin, int64_t end) {
  for (int64_t item = begin; item < end; ++item)
    static_cast<float *>(arguments[1])[item] += std::sin(static_cast<float *>(arguments[0])[item]);
}

// Replacements for it. Each sound one adds a mark of its own, which rounding would explain.

namespace {

void addMarked(void *const *arguments, int64_t begin, int64_t end, float mark) {
  addSine(arguments, begin, end);
  for (int64_t item = begin; item < end; ++item)
    static_cast<float *>(arguments[1])[item] += mark;
}

} // namespace

using lfc::test::KernelTraits;

extern "C" {

extern const KernelTraits referenceTraits = {.seconds = 2}, fastTraits = {.seconds = 1};
extern const KernelTraits fasterTraits = {.seconds = 0.5}, slowTraits = {.seconds = 9};
extern const KernelTraits mappedTraits = {.tensorMaps = 1, .sharedBytes = 200 << 10};
extern const KernelTraits faultingTraits = {.faults = true};

void reference(void *const *arguments, int64_t begin, int64_t end) {
  addSine(arguments, begin, end);
}
void fast(void *const *arguments, int64_t begin, int64_t end) {
  addMarked(arguments, begin, end, 1e-3F);
}
void faster(void *const *arguments, int64_t begin, int64_t end) {
  addMarked(arguments, begin, end, 2e-3F);
}
void slow(void *const *arguments, int64_t begin, int64_t end) {
  addMarked(arguments, begin, end, 3e-3F);
}

/// The mock's tensor map begins with its tensor's address.
void mapped(void *const *arguments, int64_t begin, int64_t end) {
  void *own[] = {*static_cast<void **>(arguments[2]), arguments[1]};
  addMarked(own, begin, end, 4e-3F);
}

void skipsTail(void *const *arguments, int64_t begin, int64_t end) {
  addSine(arguments, begin, end - 3);
}
/// By less than the largest element's share, and by more than the norm's.
void drifts(void *const *arguments, int64_t begin, int64_t end) {
  addMarked(arguments, begin, end, 0.02F);
}
void overruns(void *const *arguments, int64_t begin, int64_t end) {
  addSine(arguments, begin, end);
  static_cast<float *>(arguments[1])[end] = 0;
}
void faulting(void *const *, int64_t, int64_t) {}
void crashes(void *const *, int64_t, int64_t) { std::raise(SIGABRT); }
void hangs(void *const *, int64_t, int64_t) { pause(); }

} // extern "C"
