// The project's inline PTX, behind named functions; cluster.cuh, copy_engine.cuh and warpgroup.cuh
// have the rest. Shared memory is addressed by its 32-bit offset, which `shared_address` gives.
// What needs sm_90 says so; the rest needs sm_80.
#pragma once

namespace fuseline::ptx {

#define FUSELINE_PTX __device__ __forceinline__
#define FUSELINE_INLINE __device__ __forceinline__

using SharedAddress = unsigned;

FUSELINE_PTX SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// Hides a value from the compiler, so that what derives from it is not hoisted out of a loop to
// wait in registers.
FUSELINE_PTX unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
  requires(sizeof(T) == 8)
FUSELINE_PTX T opaque(T value) {
  asm volatile("" : "+l"(value));
  return value;
}

// Tells the compiler that all lanes have the same `value`, which then needs no register of theirs.
FUSELINE_PTX unsigned warp_uniform(unsigned value) { return __shfl_sync(~0U, value, 0); }

// ---- Arithmetic

// Both are NaN if either operand is.
FUSELINE_PTX float maximum(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

FUSELINE_PTX float minimum(float a, float b) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

FUSELINE_PTX float approximate_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Results below the normal range are zero.
FUSELINE_PTX float approximate_power_of_two(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FUSELINE_PTX float approximate_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The bits of the nearest TF32 number.
FUSELINE_PTX unsigned round_to_tf32(float x) {
  unsigned word;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));  // One instruction, unlike the other.
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
#endif
  return word;
}

// Rounds two floats into one word, `low` in its low half.
FUSELINE_PTX unsigned pack_half(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

FUSELINE_PTX unsigned pack_bfloat16(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

FUSELINE_PTX unsigned multiply_halves(unsigned a, unsigned b) {
  unsigned word;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
  return word;
}

// sm_90.
FUSELINE_PTX unsigned multiply_bfloat16s(unsigned a, unsigned b) {
  unsigned word;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
  return word;
}

FUSELINE_PTX float2 unpack_half(unsigned word) {
  float2 pair;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(pair.x), "=f"(pair.y)
      : "r"(word));
  return pair;
}

// ---- Global memory

// Loads 2 or 4 words, and has L2 fetch the 256 bytes around them. The compiler neither merges two
// such loads nor moves one past other PTX.
template <int kWords>
FUSELINE_PTX void load_words(unsigned* words, const void* from) {
  if constexpr (kWords == 4) {
    asm volatile("ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
  } else {
    static_assert(kWords == 2);
    asm volatile("ld.global.L2::256B.v2.b32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(from));
  }
}

template <int kWords>
FUSELINE_PTX void store_words(void* to, const unsigned* words) {
  if constexpr (kWords == 4) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3]));
  } else {
    static_assert(kWords == 2);
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(words[0]), "r"(words[1]));
  }
}

// These two take no branch, which would keep the compiler from interleaving the code around them.
FUSELINE_PTX void store_words_if(bool stores, void* to, const unsigned (&words)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
               :
               : "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]),
                 "r"(int{stores}));
}

FUSELINE_PTX void store_pair_if(bool stores, float* to, float x, float y) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.f32 [%0], {%1, %2}; }"
               :
               : "l"(to), "f"(x), "f"(y), "r"(int{stores}));
}

// Starts to copy 16 bytes to shared memory. Both addresses are multiples of 16.
FUSELINE_PTX void start_copy(SharedAddress to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

FUSELINE_PTX void start_copy_if(bool copies, SharedAddress to, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          to),
      "l"(from), "r"(int{copies})
      : "memory");
}

// The same through L1, for chunks whose sector or line a later copy shares.
FUSELINE_PTX void start_cached_copy(SharedAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// It keeps only the first `bytes`, and writes zeros for the rest. With none, it reads nothing.
FUSELINE_PTX void start_cached_copy(SharedAddress to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// Starts to copy 4, 8 or 16 bytes, or to write zeros in their place. Only 16 can go around L1.
template <int kBytes, bool kThroughL1>
FUSELINE_PTX void start_copy_or_zeros(SharedAddress to, const void* from, bool copies) {
  const int bytes = copies ? kBytes : 0;
  if constexpr (kThroughL1 || kBytes < 16) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  }
}

// Waits for this thread's `start_copy` calls.
FUSELINE_PTX void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of them, and waits for all but the latest `kPending` groups.
FUSELINE_PTX void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
FUSELINE_PTX void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Counts as one of the barrier's arrivals, once this thread's copies so far are done.
FUSELINE_PTX void arrive_after_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

FUSELINE_PTX void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// Both arguments are multiples of 16.
FUSELINE_PTX void prefetch_to_l2(const void* from, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
#pragma unroll 1
  for (unsigned at = 0; at < bytes; at += 128) prefetch_line(static_cast<const char*>(from) + at);
#endif
}

// These two go to L2, where the GPU's other blocks see them. Each word is atomic; nothing is
// ordered.
FUSELINE_PTX uint4 load_relaxed(const uint4* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

FUSELINE_PTX void store_relaxed(unsigned* to, unsigned word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(word));
}

// ---- Shared memory

FUSELINE_PTX unsigned load_shared(SharedAddress from) {
  unsigned word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

FUSELINE_PTX float2 load_shared_pair(SharedAddress from) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(from) : "memory");
  return v;
}

FUSELINE_PTX void load_shared_words(unsigned (&words)[2], SharedAddress from) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(from)
               : "memory");
}

FUSELINE_PTX void load_shared_words(unsigned (&words)[4], SharedAddress from) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(from)
               : "memory");
}

FUSELINE_PTX void store_shared(SharedAddress to, unsigned word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

FUSELINE_PTX void store_shared(SharedAddress to, const unsigned (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

// ---- 8x8 matrices of 16-bit elements. Lane 8m + r gives the address of row r of matrix m.

FUSELINE_PTX void load_matrices(unsigned (&words)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

FUSELINE_PTX void load_matrices_transposed(unsigned (&words)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// Both need sm_90.
FUSELINE_PTX void store_matrices(SharedAddress row, const unsigned (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

FUSELINE_PTX void store_matrices_transposed(SharedAddress row, const unsigned (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// d[16,8] += a[16,16] * b[16,8], in float16 with float sums. `b` is two words.
FUSELINE_PTX void warp_mma(float (&d)[4], uint4 a, const unsigned* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b[0]), "r"(b[1]));
}

FUSELINE_PTX void warp_mma_bfloat16(float (&d)[4], uint4 a, const unsigned* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b[0]), "r"(b[1]));
}

// The same for a[16,8] and b[8,8] in TF32, where a word holds one element.
FUSELINE_PTX void warp_mma_tf32(float (&d)[4], uint4 a, const unsigned* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b[0]), "r"(b[1]));
}

// The same for a[16,32] and b[32,8] in int8, where a word holds four elements. The sums wrap.
FUSELINE_PTX void warp_mma_int8(int (&d)[4], uint4 a, const unsigned* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b[0]), "r"(b[1]));
}

// ---- Barriers

// Waits until `threads` threads have reached barrier `id`. __syncthreads uses barrier 0.
FUSELINE_PTX void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts toward such a barrier without waiting.
FUSELINE_PTX void signal_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

FUSELINE_PTX void init_barrier(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// sm_90. Makes new barriers visible to the copy engine and, after `sync_cluster`, to the cluster.
FUSELINE_PTX void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FUSELINE_PTX void arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// sm_90. Arrives, and holds the phase open until `bytes` more have been delivered.
FUSELINE_PTX void arrive_expecting(SharedAddress barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
FUSELINE_PTX void wait_phase(SharedAddress barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred done;\n"
#if __CUDA_ARCH__ >= 900
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#else
      "again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#endif
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// ---- Dependent launch (sm_90); see KernelLaunch::is_dependent_launch

FUSELINE_PTX void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
FUSELINE_PTX void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

}  // namespace fuseline::ptx
