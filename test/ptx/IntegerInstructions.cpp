// Integer arithmetic, comparisons and logic.

#include "test/ptx/Block.h"
#include "test/ptx/Decoder.h"

#include <algorithm>

namespace lfc::ptx {
namespace {

using Int128 = __int128;

/// One lane's operands. `a` and `b` are extended from the source type.
struct Integers {
  bool isSigned() const { return type.kind == Type::Signed; }
  Int128 exact(uint64_t x) const { return isSigned() ? Int128{static_cast<int64_t>(x)} : x; }
  uint64_t highProduct() const {
    return static_cast<unsigned __int128>(exact(a)) * exact(b) >> type.bits;
  }

  Type type;
  uint64_t a, b, c, d;
  /// `b` as a shift's amount, which is a u32 whatever the type.
  uint32_t amount;
};

template <auto Compute>
bool integerOp(const Instruction &in, Warp &warp, Lanes lanes) {
  Register &result = warp.operand(in, 0);
  const Register &a = warp.operand(in, 1), &b = warp.operand(in, 2), &c = warp.operand(in, 3),
                 &d = warp.operand(in, 4);
  Type type = in.sourceType;
  forEachLane(lanes, [&](int lane) {
    result[lane] = Compute(Integers{type, type.extend(a[lane]), type.extend(b[lane]), c[lane],
                                    d[lane], static_cast<uint32_t>(b[lane])});
  });
  return true;
}

enum CarryForm : uint8_t { CarryAdd, CarrySubtract, CarryLowProduct, CarryHighProduct };

bool carryOp(const Instruction &in, Warp &warp, Lanes lanes) {
  Type bits{Type::Unsigned, in.type.bits};
  forEachLane(lanes, [&](int lane) {
    Integers x{in.type, in.type.extend(warp.operand(in, 1)[lane]),
               in.type.extend(warp.operand(in, 2)[lane])};
    if (in.variant >= CarryLowProduct) {
      x.a = in.variant == CarryLowProduct ? x.a * x.b : x.highProduct();
      x.b = warp.operand(in, 3)[lane];
    }
    Int128 term =
        Int128{bits.extend(x.b)} + (in.has(Instruction::ReadsCarry) & warp.carries >> lane);
    Int128 sum = bits.extend(x.a) + (in.variant == CarrySubtract ? -term : term);
    warp.operand(in, 0)[lane] = sum;
    if (in.has(Instruction::WritesCarry))
      warp.carries = (warp.carries & ~(1U << lane)) | Lanes{sum >> bits.bits != 0} << lane;
  });
  return true;
}

uint64_t lowBits(uint64_t count) { return count >= 64 ? UINT64_MAX : (uint64_t{1} << count) - 1; }

uint64_t extractField(Integers x) {
  uint64_t start = x.amount & 0xff, length = x.c & 0xff;
  uint64_t field = x.exact(x.a) >> std::min<uint64_t>(start, 64);
  bool isNegative = x.isSigned() && length > 0 && field >> std::min<uint64_t>(length - 1, 63) & 1;
  return isNegative ? field | ~lowBits(length) : field & lowBits(length);
}

uint64_t insertField(Integers x) {
  uint64_t start = x.c & 0xff;
  if (start >= 64)
    return x.b;
  uint64_t mask = lowBits(x.d & 0xff) << start;
  return (x.b & ~mask) | (x.a << start & mask);
}

uint64_t permuteBytes(Integers x) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i) {
    uint64_t selector = x.c >> 4 * i, byte = (x.b << 32 | x.a) >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

uint64_t lookUpLogic(Integers x) {
  uint64_t result = 0;
  for (int row = 0; row < 8; ++row)
    if (x.d >> row & 1)
      result |= (row & 4 ? x.a : ~x.a) & (row & 2 ? x.b : ~x.b) & (row & 1 ? x.c : ~x.c);
  return result;
}

template <bool IsLeft, bool Wraps>
uint64_t funnelShift(Integers x) {
  uint32_t amount = Wraps ? x.c & 31 : std::min<uint32_t>(x.c, 32);
  return IsLeft ? (x.b << 32 | x.a) << amount >> 32 : (x.b << 32 | x.a) >> amount;
}

Handler decodeCarry(Opcode &opcode, Instruction &in) {
  std::string_view name = opcode.name.substr(0, 3);
  in.flags |= opcode.name.size() == 4 && opcode.name[3] == 'c' ? Instruction::ReadsCarry : 0;
  in.flags |= opcode.take("cc") ? Instruction::WritesCarry : 0;
  if (!in.flags || (name != "add" && name != "sub" && name != "mad"))
    return nullptr;
  in.variant = name == "add"       ? CarryAdd
               : name == "sub"     ? CarrySubtract
               : opcode.take("lo") ? CarryLowProduct
               : opcode.take("hi") ? CarryHighProduct
                                   : -1;
  return in.variant < 0 ? nullptr : carryOp;
}

struct IntegerForm {
  std::string_view name, modifier;
  Handler handler;
};

// A product is whole in 64 bits, so `wide` differs from `lo` only in how many are read later.
constexpr auto multiplyAdd = integerOp<[](Integers x) { return x.a * x.b + x.c; }>;
constexpr auto multiplyAddHigh = integerOp<[](Integers x) { return x.highProduct() + x.c; }>;

// Division by zero gives some value, and does not trap.
const IntegerForm integerForms[] = {
    {"add", "", integerOp<[](Integers x) { return x.a + x.b; }>},
    {"sub", "", integerOp<[](Integers x) { return x.a - x.b; }>},
    {"mul", "lo", multiplyAdd},
    {"mul", "wide", multiplyAdd},
    {"mul", "hi", multiplyAddHigh},
    {"mad", "lo", multiplyAdd},
    {"mad", "wide", multiplyAdd},
    {"mad", "hi", multiplyAddHigh},
    {"div", "", integerOp<[](Integers x) { return x.b ? x.exact(x.a) / x.exact(x.b) : -1; }>},
    {"rem", "", integerOp<[](Integers x) { return x.b ? x.exact(x.a) % x.exact(x.b) : -1; }>},
    {"neg", "", integerOp<[](Integers x) { return -x.a; }>},
    {"abs", "", integerOp<[](Integers x) { return x.exact(x.a) < 0 ? -x.a : x.a; }>},
    {"min", "", integerOp<[](Integers x) { return std::min(x.exact(x.a), x.exact(x.b)); }>},
    {"max", "", integerOp<[](Integers x) { return std::max(x.exact(x.a), x.exact(x.b)); }>},
    {"min", "relu", integerOp<[](Integers x) {
       return std::max<Int128>(std::min(x.exact(x.a), x.exact(x.b)), 0);
     }>},
    {"max", "relu",
     integerOp<[](Integers x) { return std::max<Int128>({x.exact(x.a), x.exact(x.b), 0}); }>},
    {"and", "", integerOp<[](Integers x) { return x.a & x.b; }>},
    {"or", "", integerOp<[](Integers x) { return x.a | x.b; }>},
    {"xor", "", integerOp<[](Integers x) { return x.a ^ x.b; }>},
    {"not", "", integerOp<[](Integers x) { return ~x.a; }>},
    {"lop3", "", integerOp<lookUpLogic>},
    {"shl", "", integerOp<[](Integers x) { return x.amount < 64 ? x.a << x.amount : 0; }>},
    {"shr", "", integerOp<[](Integers x) { return x.exact(x.a) >> std::min(x.amount, 64U); }>},
    {"bfe", "", integerOp<extractField>},
    {"bfi", "", integerOp<insertField>},
    {"prmt", "", integerOp<permuteBytes>},
    {"popc", "", integerOp<[](Integers x) { return std::popcount(x.a); }>},
    {"clz", "", integerOp<[](Integers x) { return x.type.bits - std::bit_width(x.a); }>},
    {"setp", "eq", integerOp<[](Integers x) { return x.a == x.b; }>},
    {"setp", "ne", integerOp<[](Integers x) { return x.a != x.b; }>},
    {"setp", "lt", integerOp<[](Integers x) { return x.exact(x.a) < x.exact(x.b); }>},
    {"setp", "le", integerOp<[](Integers x) { return x.exact(x.a) <= x.exact(x.b); }>},
    {"setp", "gt", integerOp<[](Integers x) { return x.exact(x.a) > x.exact(x.b); }>},
    {"setp", "ge", integerOp<[](Integers x) { return x.exact(x.a) >= x.exact(x.b); }>},
};

bool convertInteger(const Instruction &in, Warp &warp, Lanes lanes) {
  Register &result = warp.operand(in, 0), &source = warp.operand(in, 1);
  forEachLane(lanes,
              [&](int lane) { result[lane] = in.type.extend(in.sourceType.extend(source[lane])); });
  return true;
}

} // namespace

Handler decodeInteger(Opcode &opcode, Instruction &in) {
  if (opcode.types.empty() || in.type.isFloat() || in.sourceType.isFloat() || in.operands.empty() ||
      in.operands[0].slots.size() != 1)
    return nullptr;
  if (opcode.name == "cvt")
    return convertInteger;
  if (opcode.name == "shf") {
    int side = opcode.takeOneOf({"l", "r"}), mode = opcode.takeOneOf({"wrap", "clamp"});
    constexpr Handler shifts[2][2] = {
        {integerOp<funnelShift<true, true>>, integerOp<funnelShift<true, false>>},
        {integerOp<funnelShift<false, true>>, integerOp<funnelShift<false, false>>}};
    return side < 0 || mode < 0 ? nullptr : shifts[side][mode];
  }
  if (Handler handler = decodeCarry(opcode, in))
    return handler;
  for (const IntegerForm &form : integerForms)
    if (form.name == opcode.name &&
        (form.modifier.empty() ? opcode.modifiers.empty() : opcode.take(form.modifier)))
      return form.handler;
  return nullptr;
}

} // namespace lfc::ptx
