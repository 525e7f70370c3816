// Paged flash attention on Hopper, for the wide tiles of prompt chunks.
//
// Shapes    queries, out [tokens, heads, D] f16; D in {128, 256}; any number of heads in a group.
// Layout    k, v [page, kv_head, 64, D] f16. Slots past the length may hold NaN.
// Work      One persistent block on each multiprocessor takes (query tile, KV head) jobs, longest
//           first. Producer warps fetch the planned pages by TMA, and the next job's queries. Two
//           warpgroups of 64 queries take turns on the tensor cores, so that one's softmax runs
//           under the other's products; each also scores the next keys while it weighs the last.
// Numerics  f32 scores, softmax and sums; probabilities are rounded to f16 once.
// Roofline  128 queries x 128 keys are 2,048 cycles of products and 1,024 of exponentials.
#include <algorithm>

#include "kernels/cuda/hopper/tma.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/gpu/attention.h"
#include "kernels/gpu/fragments.cuh"

namespace tessera::gpu {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kKeyStages = 2;
constexpr int kThreads = 3 * kWarpgroup;

struct Problem {
  CUtensorMap keys, values;
  Attention a;
};

template <int kRows, int kSize>
struct Panels {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  uint8_t data[kSize / kPanelCols][kPanelBytes];

  GPU_INLINE uint8_t* at(int row, int chunk) {
    return SharedTile<kPanelRowBytes>{data[chunk / 8]}.at(row, chunk % 8);
  }
  // From the start to step `step` of 16 columns.
  static constexpr int offset(int step) { return step / 4 * kPanelBytes + step % 4 * 32; }
};

template <int kSize>
struct Shared {
  static constexpr int kPages = kSize <= 128 ? 2 : 1;  // In one round.
  static constexpr int kKeys = kPages * kPageTokens;
  static constexpr int kQueryStages = kSize <= 128 ? 2 : 1;
  using Queries = Panels<kWideQueries, kSize>;
  using Keys = Panels<kKeys, kSize>;

  Queries queries[kQueryStages];
  Keys keys[kKeyStages], values[kKeyStages];
  Ring<kQueryStages> query_ring;
  Ring<kKeyStages> key_ring, value_ring;
};

// Jobs are dealt to the blocks forwards and backwards in turn, which evens out their lengths.
template <class Visit>
GPU_INLINE void for_each_job(const BatchView& batch, Visit visit) {
  for (int round = 0;; ++round) {
    const int job = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    if (job >= batch.wide_count * batch.shape.kv_heads) return;
    visit(QueryTile(batch.wide[job / batch.shape.kv_heads]), job % batch.shape.kv_heads);
  }
}

// Ends a warp's copy_async() into a ring's buffer.
GPU_INLINE void publish_copies() {
  commit_copies();
  await_copies<0>();
  publish_shared();
  __syncwarp();
}

template <int kSize>
GPU_INLINE void produce_queries(const Attention& a, Shared<kSize>& shared) {
  constexpr int kChunks = kSize / 8;
  Cursor at;
  for_each_job(a.batch, [&](const QueryTile& tile, int kv_head) {
    Barrier& full = shared.query_ring.acquire(at);
#pragma unroll 1
    for (int query = lane_id() / 4; query < kWideQueries; query += kWarp / 4) {
      const uint16_t* head = a.head(a.queries, tile, kv_head, min(query, tile.queries - 1));
#pragma unroll
      for (int first = 0; first < kChunks; first += 4)
        copy_async(shared.queries[at.slot].at(query, first + lane_id() % 4),
                   head + 8 * (first + lane_id() % 4));
    }
    publish_copies();
    if (lane_id() == 0) full.arrive();
    at.advance(Shared<kSize>::kQueryStages);
  });
}

// Keys that are missing or unwritten get masked, whatever their bytes. Values are multiplied by
// zero instead, so they must be finite: such pages are copied by hand, with zeros.
template <bool kValues, int kSize>
GPU_INLINE void produce_pages(const Problem& p, Shared<kSize>& shared) {
  constexpr int kPages = Shared<kSize>::kPages;
  constexpr int kChunks = kSize / 8;
  const Attention& a = p.a;
  Cursor at;
  for_each_job(a.batch, [&](const QueryTile& tile, int kv_head) {
    const int32_t* pages = a.batch.pages + tile.page_table;
    for (int first = tile.begin; first < tile.end; first += kPages, at.advance(kKeyStages)) {
      const int whole =
          min(kPages, (kValues ? min(tile.end, tile.length / kPageTokens) : tile.end) - first);
      const int own_page = pages[min(first + lane_id() % kPages, tile.end - 1)];
      Barrier& full = (kValues ? shared.value_ring : shared.key_ring).acquire(at);
      auto& target = (kValues ? shared.values : shared.keys)[at.slot];
      if (kValues && whole < kPages) {
        const int written =
            min(tile.length, tile.end * kPageTokens) - (first + whole) * kPageTokens;
        const uint16_t* source =
            CacheBlock(a.cache, true, a.batch.shape, pages[tile.end - 1], kv_head).halves(0);
#pragma unroll 4
        for (int item = lane_id(); item < (kPages - whole) * kPageTokens * kChunks; item += kWarp)
          copy_async(target.at(whole * kPageTokens + item / kChunks, item % kChunks),
                     source + 8 * (item % (kPageTokens * kChunks)), item / kChunks < written);
        publish_copies();
      }
      if (lane_id() == 0) full.arrive_expecting(whole * kPageTokens * kSize * 2);
      __syncwarp();
      if (lane_id() < whole) {
#pragma unroll
        for (int panel = 0; panel < kSize / kPanelCols; ++panel)
          copy_box(target.data[panel] + lane_id() * kPageTokens * kPanelRowBytes,
                   kValues ? p.values : p.keys,
                   (own_page * a.batch.shape.kv_heads + kv_head) * kPageTokens, panel * kPanelCols,
                   full);
        if (!kValues && a.key_tiles_loaded != nullptr) atomicAdd(a.key_tiles_loaded, 1ULL);
      }
    }
  });
}

template <int kSize>
class Consumer {
  using S = Shared<kSize>;
  static constexpr int kKeys = S::kKeys;

 public:
  GPU_INLINE Consumer(const Attention& a, S& shared, int warp)
      : a_(a), shared_(shared), warp_(warp) {
    if (group() == 1) pass_turn();
  }

  GPU_INLINE void run(const QueryTile& tile, int kv_head) {
    float scores[kKeys / 2];
    uint4 weights[kKeys / 16];
    float out[kSize / 2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      last_key_[half] = a_.position(tile, min(query(half), tile.queries - 1));
      best_[half] = kNoScore;
      total_[half] = 0;
    }
    const int first_masked = a_.position(tile, 0) + 1;

    shared_.query_ring.await(queries_);
    shared_.key_ring.await(keys_);
    await_turn();
    start_scores(scores);
    pass_turn();
    await_products<0>();
    soften(scores, tile.begin * kPageTokens, first_masked);
    round(scores, weights);

    for (int page = tile.begin + S::kPages; page < tile.end; page += S::kPages) {
      shared_.key_ring.await(keys_);
      await_turn();
      start_scores(scores);
      rescale(out);
      start_weighing(weights, out);
      pass_turn();
      await_products<1>();
      soften(scores, page * kPageTokens, first_masked);
      await_weighing(out);
      round(scores, weights);
    }
    rescale(out);
    start_weighing(weights, out);
    await_weighing(out);
    write_output(tile, kv_head, out);
  }

  // Takes up the turn that the other group has passed last.
  GPU_INLINE void finish() const {
    if (group() == 0) await_turn();
  }

 private:
  GPU_INLINE int group() const { return warp_ / 4; }
  GPU_INLINE int query(int half) const { return warp_ * 16 + half * 8 + lane_id() / 4; }

  GPU_INLINE void await_turn() const {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + group()) : "memory");
  }
  GPU_INLINE void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(2 - group()) : "memory");
  }

  GPU_INLINE void start_scores(float (&scores)[kKeys / 2]) {
    const Descriptor q =
        Descriptor::of(shared_.queries[queries_.slot].data) + group() * 64 * kPanelRowBytes;
    const Descriptor k = Descriptor::of(shared_.keys[keys_.slot].data);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSize / 16; ++step)
      wgmma(scores, q + S::Queries::offset(step), k + S::Keys::offset(step), step > 0);
    commit_products();
  }

  GPU_INLINE void start_weighing(uint4 (&weights)[kKeys / 16], float (&out)[kSize / 2]) {
    shared_.value_ring.await(values_);
    const Descriptor v = Descriptor::of(shared_.values[values_.slot].data, S::Keys::kPanelBytes);
    pin(out);
    pin(weights);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      wgmma<true>(out, weights[step], v + step * 16 * kPanelRowBytes);
    commit_products();
  }

  GPU_INLINE void await_weighing(float (&out)[kSize / 2]) {
    await_products<0>();
    pin(out);
    shared_.value_ring.release_by_warp(values_.slot);
    values_.advance(kKeyStages);
  }

  // Turns finished scores into weights relative to each row's best so far.
  GPU_INLINE void soften(float (&scores)[kKeys / 2], int first_key, int first_masked) {
    pin(scores);
    shared_.key_ring.release_by_warp(keys_.slot);
    keys_.advance(kKeyStages);
    if (first_key + kKeys > first_masked) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i)
        if (i / 4 * 8 + i % 2 > last_key_[i / 2 % 2] - first_key - lane_id() % 4 * 2)
          scores[i] = -INFINITY;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = -INFINITY;
#pragma unroll
      for (int i = 2 * half; i < kKeys / 2; i += 4)
        largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
      const float best = fmaxf(best_[half], warp_reduce<4>(largest, Max{}) * a_.log2_scale);
      kept_[half] = fast_exp2(best_[half] - best);
      best_[half] = best;
      total_[half] *= kept_[half];
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], a_.log2_scale, -best_[i / 2 % 2]));
      total_[i / 2 % 2] += scores[i];
    }
    pin(scores);
  }

  GPU_INLINE static void round(const float (&scores)[kKeys / 2], uint4 (&weights)[kKeys / 16]) {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      const float* s = scores + 8 * step;
      weights[step] = {pack_halves(s[0], s[1]), pack_halves(s[2], s[3]), pack_halves(s[4], s[5]),
                       pack_halves(s[6], s[7])};
    }
  }

  GPU_INLINE void rescale(float (&out)[kSize / 2]) const {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) out[i] *= kept_[i / 2 % 2];
  }

  // Through the warp's own rows of the queries, so that each global store is 16 bytes.
  GPU_INLINE void write_output(const QueryTile& tile, int kv_head, const float (&out)[kSize / 2]) {
    auto& staging = shared_.queries[queries_.slot];
    const int quad = lane_id() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = 1 / warp_reduce<4>(total_[half], Sum{});
#pragma unroll
      for (int chunk = 0; chunk < kSize / 8; ++chunk)
        store(
            staging.at(query(half), chunk) + 4 * quad,
            pack_halves(out[4 * chunk + 2 * half] * share, out[4 * chunk + 2 * half + 1] * share));
    }
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (query(half) >= tile.queries) break;
      uint16_t* head = a_.head(a_.out, tile, kv_head, query(half));
#pragma unroll
      for (int first = 0; first < kSize / 8; first += 4)
        store(head + 8 * (first + quad), load<uint4>(staging.at(query(half), first + quad)));
      if (quad == 0) a_.set_unit(tile, kv_head, query(half));
    }
    shared_.query_ring.release_by_thread(queries_.slot);
    queries_.advance(S::kQueryStages);
  }

  const Attention& a_;
  S& shared_;
  const int warp_;
  Cursor queries_;
  Cursor keys_, values_;
  // For the lane's two rows.
  int last_key_[2];
  float best_[2], total_[2], kept_[2];
};

template <int kSize>
__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Problem p) {
  auto& shared = *reinterpret_cast<Shared<kSize>*>(aligned_shared());
  shared.query_ring.init(kConsumerWarps * kWarp);
  shared.key_ring.init(kConsumerWarps);
  shared.value_ring.init(kConsumerWarps);
  __syncthreads();
  begin_kernel();

  const int warp = uniform_warp_id();
  if (warp >= kConsumerWarps) {
    shrink_registers<40>();
    if (warp == kConsumerWarps) produce_queries(p.a, shared);
    if (warp == kConsumerWarps + 1) produce_pages<false>(p, shared);
    if (warp == kConsumerWarps + 2) produce_pages<true>(p, shared);
  } else {
    grow_registers<232>();
    Consumer<kSize> consumer(p.a, shared, warp);
    for_each_job(p.a.batch,
                 [&](const QueryTile& tile, int kv_head) { consumer.run(tile, kv_head); });
    consumer.finish();
  }
}

}  // namespace

void attend_wide_wgmma(Queue& queue, const Attention& a) {
  const HeadShape shape = a.batch.shape;
  if (is_quantised(a.cache)) return attend_wide_mma(queue, a);
  with_head_size(shape.size, [&](auto size) {
    if constexpr (size() < 128) {
      attend_wide_mma(queue, a);
    } else {
      queue.note("attention/wgmma");
      const size_t rows = static_cast<size_t>(a.cache.pages) * shape.kv_heads * kPageTokens;
      const int blocks = std::min(a.batch.wide_count * shape.kv_heads, queue.multiprocessors);
      queue.launch(attention_kernel<size()>, {dim3(blocks), kThreads, sizeof(Shared<size()>)},
                   {map_halves(a.cache.keys, rows, size(), kPageTokens),
                    map_halves(a.cache.values, rows, size(), kPageTokens), a});
    }
  });
}

}  // namespace tessera::gpu
