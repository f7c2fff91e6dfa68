// Small kernels with known results. test_ptx_interpreter.py checks the tensor cores' layouts.

#include "test/ptx/Interpreter.h"
#include "test/ptx/TensorMap.h"
#include "test/ptx/Types.h"

#include <gmock/gmock.h>

#include <numeric>

namespace lfc::ptx {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// A kernel whose body has %tid, a buffer at %data, a tensor map at %map, and shared memory at
/// %shared. `%out` goes to the thread's word of `outputs`.
class PtxTest : public testing::TestWithParam<Order> {
protected:
  PtxTest() { std::iota(data.begin(), data.end(), 0); }

  Counts run(const std::string &body, int64_t threads = 32) {
    std::string text = R"(
      .extern .shared .align 1024 .b8 dynamic[];
      .global .align 4 .b8 table[8] = {1, 0, 0, 0, 2, 1};
      .entry test(.param .u64 data, .param .u64 map, .param .u64 outputs) {
        .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<16>, %tid, %shared, %out;
        .reg .b64 %d<4>, %data, %map;
        ld.param.b64 %data, [data]; ld.param.b64 %map, [map];
        mov.u32 %tid, %tid.x; mov.u32 %shared, dynamic;
    )" + body + R"(
        ld.param.b64 %d0, [outputs]; mad.wide.u32 %d0, %tid, 4, %d0; st.global.b32 [%d0], %out;
        ret;
      })";
    outputs.assign(threads, 0);
    Launch launch{.threads = threads,
                  .dynamicSharedBytes = 8192,
                  .arguments = {data.data(), map.data(), outputs.data()},
                  .buffers = {std::as_writable_bytes(std::span(data)), map,
                              std::as_writable_bytes(std::span(outputs))},
                  .order = GetParam()};
    return Module(text).launch("test", launch);
  }

  void expectFault(const std::string &body, const char *message, int64_t threads = 32) {
    EXPECT_THAT([&] { run(body, threads); }, ThrowsMessage<Fault>(HasSubstr(message))) << body;
  }

  /// Of u32.
  const char *encode(const std::vector<uint64_t> &sizes, const std::vector<uint64_t> &strides,
                     const std::vector<uint32_t> &box, int swizzle) {
    std::vector<uint32_t> ones(sizes.size(), 1);
    return encodeTensorMap(map.data(), 2, sizes.size(), data.data(), sizes.data(), strides.data(),
                           box.data(), ones.data(), 0, swizzle, 0, 0);
  }

  alignas(64) std::array<std::byte, 128> map{};
  std::vector<uint32_t> data = std::vector<uint32_t>(1024), outputs;
};

INSTANTIATE_TEST_SUITE_P(Orders, PtxTest, testing::Values(Order::Early, Order::Late));

TEST_P(PtxTest, ComputesAsTheIsaSays) {
  const std::pair<const char *, uint32_t> cases[] = {
      {"mul.hi.s32 %out, -2, 0x40000001;", 0xffffffff},
      {"mul.hi.u32 %out, -2, 0x40000001;", 0x40000000},
      {"mul.hi.u64 %d1, -1, -1; cvt.u32.u64 %out, %d1;", 0xfffffffe},
      {"div.s32 %out, -7, 2;", -3U},
      {"rem.u32 %out, -7, 10;", 9},
      {"shr.s32 %out, 0x80000000, 40;", 0xffffffff},
      {"shl.b32 %out, 1, 32;", 0},
      {"shf.l.wrap.b32 %out, 0x80000000, 1, 33;", 3},
      {"bfe.s32 %out, 0xb0, 4, 4;", -5U},
      {"bfi.b32 %out, 5, 0xfff, 4, 4;", 0xf5f},
      {"prmt.b32 %out, 0x33221180, 0x77665544, 0x8741;", 0xff774411},
      {"lop3.b32 %out, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a},
      {"mad.lo.cc.u32 %r0, -1, 2, 2; madc.hi.u32 %out, -1, 2, 0;", 2},
      {"cvt.s32.s8 %out, 0x180;", -128U},
      {"mov.b32 {%h0, %h1}, 0x11112222; mov.b32 %out, {%h1, %h0};", 0x22221111},
      // Ties go to even, and the first source is the high half.
      {"cvt.rn.bf16x2.f32 %out, 0f3F808000, 0f3F818000;", 0x3f803f82},
      {"cvt.rn.bf16x2.f32 %out, 0f7F7FFFFF, 0f80000000;", 0x7f808000},
      {"cvt.rn.satfinite.e4m3x2.f32 %h0, 1000.0, -0.005859375; cvt.u32.u16 %out, %h0;", 0x7e83},
      {"cvt.rn.f16x2.e4m3x2 %out, 0x7e01;", 0x5f001800},
      {"fma.rn.bf16x2 %out, 0x40004040, 0x40404040, 0x3f80bf80;", 0x40e04100},
      {"fma.rm.f32 %out, 1.75, 1.0, 0f4B400000;", 0x4b400001},
      {"cvt.rni.s32.f32 %out, -2.5;", -2U},
      {"cvt.rzi.s32.f32 %out, 0f7F000000;", 0x7fffffff},
      {"cvt.sat.f32.f32 %out, 0f7FC00000;", 0},
      {"ex2.approx.f32 %out, -130.0;", 0x80000},
      {"ex2.approx.ftz.f32 %out, -130.0;", 0},
      {"max.f32 %out, 0f7FC00000, 1.0;", 0x3f800000},
      {"max.NaN.f32 %out, 0f7FC00000, 1.0;", 0x7fffffff},
      {"setp.ne.f32 %p0, 0f7FC00000, 1.0; setp.geu.f32 %p1, 0f7FC00000, 1.0;"
       "selp.b32 %r0, 1, 0, %p0; selp.b32 %out, %r0, 7, %p1;",
       0},
      {"ld.global.b32 %out, [table+4];", 0x102},
      {"shfl.sync.down.b32 %out, %tid, 3, 31, -1;", 3},
      {"shfl.sync.idx.b32 %out, %tid, 13, 0x181f, -1;", 5},
      {"setp.lt.u32 %p0, %tid, 3; vote.sync.ballot.b32 %out, !%p0, -1;", ~7U},
      {"red.global.add.u32 [%data+4], %tid; ld.global.b32 %out, [%data+4];", 497},
      {".local .align 4 .b8 depot[8]; cvta.local.u64 %d1, depot; add.s32 %r0, %tid, 9;"
       "st.b32 [%d1+4], %r0; ld.local.b32 %out, [depot+4];",
       9},
  };
  for (auto [body, expected] : cases) {
    run(body);
    EXPECT_EQ(outputs[0], expected) << body;
  }
}

TEST_P(PtxTest, RefusesWhatIsUnknownOrUndefined) {
  expectFault("brev.b32 %out, 1;", "unknown instruction brev.b32");
  expectFault("add.sat.s32 %out, 1, 2;", "unknown instruction");
  expectFault("ld.global.b32 %out, [%data+4096];", "out of bounds");
  expectFault("ld.global.v2.b32 {%r0, %r1}, [%data+4];", "misaligned");
  expectFault("st.shared.b32 [%shared+8192], 0;", "out of bounds");
  expectFault("mbarrier.arrive.shared.b64 _, [%shared];", "not initialized");
  expectFault("bar.sync 1, 64;", "deadlock");
  expectFault("setp.lt.u32 %p0, %tid, 3; @%p0 bar.sync 0; bar.sync 0;", "deadlock");
}

TEST_P(PtxTest, ReconvergesAfterABlockThatIsOutOfLine) {
  Counts counts = run(R"(
      mov.b32 %r0, 1; setp.eq.u32 %p0, %tid, 5; @%p0 bra aside;
    joined:
      xor.b32 %r0, %r0, 2; shfl.sync.bfly.b32 %out, %r0, 5, 31, -1; bra done;
    aside:
      mov.b32 %r0, 8; bra joined;
    done:)");
  EXPECT_EQ(outputs[0], 10);
  EXPECT_EQ(outputs[5], 3);
  EXPECT_EQ(counts.executed("xor"), 1);
}

TEST_P(PtxTest, FindsRacesBetweenWarps) {
  std::string write = "mad.lo.u32 %r0, %tid, 4, %shared; st.shared.b32 [%r0], %tid;";
  std::string read = "xor.b32 %r1, %r0, 128; ld.shared.b32 %out, [%r1];", barrier = "bar.sync 0;";
  run(write + barrier + read + barrier + write, 64);
  EXPECT_EQ(outputs[1], 33);
  expectFault(write + read, "a race", 64);
  expectFault(write + barrier + read + write, "a race", 64);
  // Neighbouring bytes are no race.
  run("shr.u32 %r0, %tid, 5; add.u32 %r0, %r0, %shared; st.shared.b8 [%r0], 1;", 64);
}

TEST_P(PtxTest, CountsBankConflicts) {
  auto conflicts = [&](int stride, const std::string &access) {
    return run(fmt::format("mad.lo.u32 %r0, %tid, {}, %shared; {}, [%r0];", stride, access))
        .bankConflicts();
  };
  EXPECT_EQ(conflicts(0, "ld.shared.b32 %r1"), 0);
  EXPECT_EQ(conflicts(2, "ld.shared.b16 %h0"), 0);
  EXPECT_EQ(conflicts(8, "ld.shared.b32 %r1"), 1);
  EXPECT_EQ(conflicts(128, "ld.shared.b32 %r1"), 31);
  EXPECT_EQ(conflicts(16, "ld.shared.v4.b32 {%r1, %r2, %r3, %r4}"), 0);
  EXPECT_EQ(conflicts(128, "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}"), 14);
  EXPECT_EQ(conflicts(144, "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}"), 0);
}

TEST_P(PtxTest, CopiesAsynchronouslyAndFillsWithZeros) {
  std::string copy = R"(
    mad.lo.u32 %r0, %tid, 16, %shared; mad.wide.u32 %d1, %tid, 16, %data;
    setp.lt.u32 %p0, %tid, 2; selp.b32 %r1, 16, 4, %p0;
    cp.async.cg.shared.global [%r0], [%d1], 16, %r1;)";
  std::string read = "ld.shared.b32 %out, [%r0+4];";
  std::string throughMbarrier = R"(
    mbarrier.init.shared.b64 [%shared+4096], 32;
    cp.async.mbarrier.arrive.noinc.shared.b64 [%shared+4096];
    mbarrier.try_wait.parity.shared.b64 %p0, [%shared+4096], 0;)";
  for (const std::string &wait : {std::string("cp.async.wait_all;"), throughMbarrier}) {
    run(fmt::format("{}{}{}", copy, wait, read));
    EXPECT_EQ(outputs[1], 5);
    EXPECT_EQ(outputs[2], 0);
  }
  expectFault(copy + "cp.async.wait_group 0;" + read, "no wait");
  expectFault(copy + "cp.async.commit_group; cp.async.wait_group 1;" + read, "no wait");
}

TEST_P(PtxTest, LoadsABoxOfFiveDimensions) {
  ASSERT_EQ(encode({7, 2, 2, 2, 3}, {32, 64, 128, 256}, {8, 2, 1, 2, 2}, 1), nullptr);
  run(R"(
    setp.eq.u32 %p0, %tid, 0; @%p0 mbarrier.init.shared.b64 [%shared+4096], 1; bar.sync 0;
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%shared+4096], 256;
    @%p0 cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes
        [%shared], [%map, {0, 0, 1, -1, 1}], [%shared+4096];
    mbarrier.try_wait.parity.shared.b64 %p1, [%shared+4096], 0;
    mad.lo.u32 %r0, %tid, 4, %shared; ld.shared.b32 %out, [%r0];)",
      64);
  for (uint32_t i = 0; i < 64; ++i) {
    bool isInside = i % 8 < 7 && i / 16 % 2 == 1;
    // In the second 128 bytes, the halves of each 32 change places.
    EXPECT_EQ(outputs[i < 32 ? i : i ^ 4], isInside ? i % 16 + 16 + 64 * (1 + i / 32) : 0) << i;
  }
}

TEST_P(PtxTest, RefusesTensorMapsThatTheDriverWould) {
  EXPECT_EQ(encode({32, 8}, {128}, {32, 256}, 3), nullptr);
  EXPECT_THAT(encode({32, 8}, {136}, {32, 8}, 3), HasSubstr("stride"));
  EXPECT_THAT(encode({32, 0}, {128}, {32, 8}, 3), HasSubstr("size"));
  EXPECT_THAT(encode({32, 8}, {128}, {32, 257}, 3), HasSubstr("256"));
  EXPECT_THAT(encode({32, 8}, {128}, {32, 8}, 2), HasSubstr("swizzle"));
  EXPECT_THAT(encode({32, 8}, {128}, {6, 8}, 0), HasSubstr("16 bytes"));
}

TEST_P(PtxTest, GuardsWhatAWgmmaUses) {
  // Ones times ones, with B unswizzled in 256 bytes.
  std::string fill = R"(
    mov.b32 %r4, 0x3f803f80; mad.lo.u32 %r5, %tid, 4, %shared; st.shared.b32 [%r5], %r4;
    cvt.u64.u32 %d1, %shared; shr.u64 %d1, %d1, 4; or.b64 %d1, %d1, 0x80000;)";
  std::string fence = "fence.proxy.async;", barrier = "bar.sync 0;";
  std::string multiply = R"(
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16
        {%out, %r1, %r2, %r3}, {%r4, %r4, %r4, %r4}, %d1, 0, 1, -1, 0;
    wgmma.commit_group.sync.aligned;)";
  std::string wait = "wgmma.wait_group.sync.aligned 0;", overwrite = "st.shared.b32 [%r5], 0;";
  std::string started = fill + fence + barrier + multiply;
  // The proxy fence may be the writer's or the reader's.
  const std::string sound[] = {started + wait + overwrite,
                               fill + barrier + fence + multiply + wait};
  for (const std::string &body : sound) {
    run(body, 128);
    EXPECT_THAT(outputs, testing::Each(bitsOf(-16)));
  }
  expectFault(fence + fill + barrier + multiply + wait, "no fence.proxy.async", 128);
  expectFault(started, "the accumulator of a wgmma in flight", 128);
  expectFault(started + "mov.b32 %r4, 0;" + wait, "an operand of a wgmma in flight", 128);
  expectFault(started + barrier + overwrite + wait, "no wait orders this write", 128);
}

} // namespace
} // namespace lfc::ptx
