// RUN: lfc-opt %s --verify-ranks --split-input-file --verify-diagnostics

// Sound: both start before they wait.
exec.transfer @down @a -> @b on #dist.channel<"activations" over [] of 2 between 0, 1>
exec.transfer @up @c -> @d on #dist.channel<"gradients" over [] of 2 between 1, 0>
exec.entry "train" on 0 {
  exec.step start @down[0]
  exec.step start @up[0]
  exec.step wait @down[0]
  exec.step wait @up[0]
}
exec.entry "train" on 1 {
  exec.step start @up[0]
  exec.step start @down[0]
  exec.step wait @up[0]
  exec.step wait @down[0]
}

// -----

// Rank 1 has its send and its receive swapped.
exec.transfer @down @a -> @b on #dist.channel<"activations" over [] of 2 between 0, 1>
exec.transfer @up @c -> @d on #dist.channel<"gradients" over [] of 2 between 1, 0>
exec.entry "train" on 0 {
  // expected-error @+1 {{deadlocks: rank 0 waits for down of micro-batch 0, which rank 1 never gets to}}
  exec.step start @down[0]
  exec.step wait @down[0]
  exec.step start @up[0]
  exec.step wait @up[0]
}
exec.entry "train" on 1 {
  exec.step start @up[0]
  exec.step wait @up[0]
  exec.step start @down[0]
  exec.step wait @down[0]
}

// -----

// Two sends are swapped.
exec.transfer @down @a -> @b on #dist.channel<"activations" over [] of 2 between 0, 1>
exec.transfer @up @c -> @d on #dist.channel<"gradients" over [] of 2 between 1, 0>
exec.entry "train" on 0 {
  // expected-error @+1 {{is mismatched: rank 0 starts down of micro-batch 1 where rank 1 starts down of micro-batch 0}}
  exec.step start @down[1]
  exec.step start @down[0]
}
exec.entry "train" on 1 {
  exec.step start @down[0]
  exec.step start @down[1]
}

// -----

exec.transfer @down @a -> @b on #dist.channel<"activations" over [] of 2 between 0, 1>
exec.transfer @up @c -> @d on #dist.channel<"gradients" over [] of 2 between 1, 0>
exec.entry "train" on 0 {
  // expected-error @+1 {{where rank 1 starts nothing}}
  exec.step start @down[0]
}

// -----

func.func @wide(%a: memref<4x4xf32>) {
  // expected-error @+1 {{rank 0 starts all_reduce of memref<4x4xf32> where rank 1 starts all_reduce of memref<4x2xf32>}}
  %sum = exec.start all_reduce on #dist.channel<"totals" over [] of 2 between 0, 1> %a -> %a : memref<4x4xf32>, memref<4x4xf32>
  exec.wait %sum
  return
}
func.func @narrow(%a: memref<4x2xf32>) {
  %sum = exec.start all_reduce on #dist.channel<"totals" over [] of 2 between 0, 1> %a -> %a : memref<4x2xf32>, memref<4x2xf32>
  exec.wait %sum
  return
}
exec.entry "train" on 0 {
  exec.step run @wide[0]
}
exec.entry "train" on 1 {
  exec.step run @narrow[0]
}
