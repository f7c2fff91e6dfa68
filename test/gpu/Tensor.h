#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lfc::test {

enum class Element { F32, Bf16, I32, E4m3 };

size_t bytesOf(Element element);
/// As MLIR spells it.
const char *nameOf(Element element);

/// A strided tensor at an odd address. The gaps between its rows hold a pattern that must survive.
class Tensor {
public:
  /// `gap` elements follow each run of the last dimension. The elements start as NaNs, or as -1.
  Tensor(Element element, std::vector<int64_t> shape, int64_t gap = 0);
  /// Values in [-1, 1].
  static Tensor random(Element element, std::vector<int64_t> shape, int64_t gap, unsigned seed);
  /// A copy at a multiple of 16 bytes.
  Tensor aligned() const;

  /// Elements are numbered as if the tensor were dense.
  double get(int64_t index) const;
  /// bf16 is cut off, and E4M3 rounded to the nearest, ties to even.
  void set(int64_t index, double value);
  std::vector<double> values() const;
  void *data();
  bool gapsAreIntact() const;

  Element element;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  int64_t size = 1;

private:
  size_t byteOffset(int64_t index) const;

  std::vector<unsigned char> bytes;
  /// The bytes of the pattern before the first element.
  size_t lead;
};

/// Expects each element within `tolerance`, plus the rounding of its type, and the gaps untouched.
void expectClose(const Tensor &actual, const std::vector<double> &expected, double tolerance,
                 const std::string &name);

} // namespace lfc::test
