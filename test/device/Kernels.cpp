// A host module, as the compiler would write one.

#include <cmath>
#include <cstdint>

/// (x, y): y += sin(x). An item that ran twice or never would show.
extern "C" void addSine(void *const *arguments, int64_t begin, int64_t end) {
  for (int64_t item = begin; item < end; ++item)
    static_cast<float *>(arguments[1])[item] += std::sin(static_cast<float *>(arguments[0])[item]);
}
